"""Runs an ONNX graph on the CPU with every tensor rounded to its declared dtype.

ONNX Runtime's CPU provider computes an FP16 graph in FP32, which hides overflow. This is ONNX's
reference evaluator, with its slow operators replaced by torch: FP32 internally, rounded on output.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch import Tensor

Array = NDArray[Any]


class TorchOperator(OpRun):
    def _run(self, *inputs: Array | None, **attributes: Any) -> tuple[Array]:
        assert inputs[0] is not None
        fp32_inputs = [None if x is None else torch.tensor(x).float() for x in inputs]
        dtype = torch.from_numpy(np.empty(0, inputs[0].dtype)).dtype
        return (self.compute_output(*fp32_inputs, **attributes).to(dtype).numpy(),)

    def compute_output(self, *inputs: Any, **attributes: Any) -> Tensor:
        raise NotImplementedError


def _pad_inputs(inputs: tuple[Any, ...], count: int) -> list[Any]:
    """Pad `inputs` to `count` with None, for omitted optional inputs."""
    return [*inputs, *[None] * (count - len(inputs))]


class Conv(TorchOperator):
    def compute_output(self, *inputs: Any, **attributes: Any) -> Tensor:
        x, weight, bias = _pad_inputs(inputs, 3)
        spatial_rank = x.ndim - 2
        pads = attributes["pads"] or [0] * 2 * spatial_rank
        axes = reversed(range(spatial_rank))
        x = F.pad(x, [pads[axis + end] for axis in axes for end in (0, spatial_rank)])
        conv_function = (F.conv1d, F.conv2d, F.conv3d)[spatial_rank - 1]
        strides, dilation = attributes["strides"] or 1, attributes["dilations"] or 1
        return conv_function(x, weight, bias, strides, 0, dilation, attributes["group"])


class ConvTranspose(TorchOperator):
    def compute_output(self, *inputs: Any, **attributes: Any) -> Tensor:
        x, weight, bias = _pad_inputs(inputs, 3)
        pads, output_padding = attributes["pads"][:2], attributes["output_padding"] or 0
        return F.conv_transpose2d(
            x, weight, bias, attributes["strides"], pads, output_padding, attributes["group"]
        )


class GroupNormalization(TorchOperator):
    def compute_output(self, *inputs: Any, **attributes: Any) -> Tensor:
        return F.group_norm(
            inputs[0], attributes["num_groups"], inputs[1], inputs[2], attributes["epsilon"]
        )


class InstanceNormalization(TorchOperator):
    def compute_output(self, *inputs: Any, **attributes: Any) -> Tensor:
        return F.group_norm(inputs[0], len(inputs[1]), inputs[1], inputs[2], attributes["epsilon"])


class MatMul(TorchOperator):
    def compute_output(self, *inputs: Any, **attributes: Any) -> Tensor:
        return torch.matmul(*inputs)


class MaxPool(TorchOperator):
    def compute_output(self, *inputs: Any, **attributes: Any) -> Tensor:
        return F.max_pool2d(
            inputs[0], attributes["kernel_shape"], attributes["strides"], attributes["pads"][:2]
        )


class Sigmoid(TorchOperator):
    def compute_output(self, *inputs: Any, **attributes: Any) -> Tensor:
        return torch.sigmoid(inputs[0])


class Resize(TorchOperator):
    def compute_output(self, *inputs: Any, **attributes: Any) -> Tensor:
        x, _, scales, sizes = _pad_inputs(inputs, 4)
        shape = torch.tensor(x.shape) * scales if sizes is None else sizes
        mode = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}[attributes["mode"]]
        return F.interpolate(x, shape[2 - x.ndim :].int().tolist(), mode=mode)


class StrictEvaluator:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._evaluator = ReferenceEvaluator(model, new_ops=list(TorchOperator.__subclasses__()))
        # The largest FP16 magnitude in any run so far; NaN if any value was NaN.
        self.peak_magnitude = 0.0

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        # The evaluator's own loop would keep every tensor alive: gigabytes at full size.
        evaluator = self._evaluator
        values = {"": None, **evaluator.rt_inits_}
        values.update(zip(evaluator.input_names, inputs, strict=True))
        last_use = {name: node for node in evaluator.rt_nodes_ for name in node.input}
        for node in evaluator.rt_nodes_:
            with np.errstate(all="ignore"):
                outputs = node.run(*(values[name] for name in node.input))
            values.update(zip(node.output, outputs, strict=False))
            for output in outputs:
                if output.dtype == np.float16 and output.size:
                    self.peak_magnitude = float(
                        np.maximum(self.peak_magnitude, torch.tensor(output).abs().max().item())
                    )
            for name in set(node.input) - {"", *evaluator.output_names}:
                if last_use[name] is node:
                    del values[name]
        return [np.asarray(values[name]) for name in evaluator.output_names]
