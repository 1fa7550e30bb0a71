"""Parses TensorRT-RTX's build log to show how a graph compiles for an A100. Needs no GPU."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hfi.common.extras import report_missing_extras
from hfi.common.precision import FP16
from hfi.export.tensorrt_api import TensorRT
from hfi.models.stage import Shape

_LAYER_PATTERN = re.compile(
    r"Name: (\S+), LayerType: (\w+), Inputs: (.*?), Constants: (.*?), Outputs: (.*?), TacticName"
)
_TENSOR_PATTERN = re.compile(
    r"Name: (\S+), Dimensions: \[(.*?)\], Strides: \[.*?\],.*?Datatype: (\w+)"
)
_BYTES_BY_DTYPE = {"Half": 2, "Float": 4, "Int32": 4, "Int64": 8}  # other dtypes take 1 byte


@dataclass(frozen=True)
class LoggedTensor:
    name: str
    shape: Shape  # the batch axis is that of the whole batch
    dtype: str

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_count(self) -> int:
        return self.element_count * _BYTES_BY_DTYPE.get(self.dtype, 1)


@dataclass(frozen=True)
class Layer:
    """One kernel. Its name lists what was fused into it, as in `__myl_SiluGnor`."""

    name: str
    kind: str  # correlation is a convolution, gemm a matrix product, kgen a generated kernel
    inputs: list[LoggedTensor]
    constants: list[LoggedTensor]
    outputs: list[LoggedTensor]

    @property
    def is_convolution(self) -> bool:
        return self.kind in ("correlation", "deconv")

    @property
    def is_product(self) -> bool:
        return self.is_convolution or self.kind == "gemm" or "Fc" in self.name


@dataclass(frozen=True)
class Build:
    layers: list[Layer]
    activation_bytes: int


@cache
def _load_tensorrt_rtx() -> TensorRT:
    with report_missing_extras():
        return TensorRT("tensorrt_rtx")


def inspect_build(graph_path: Path, shapes: Mapping[str, Shape], batch_size: int) -> Build:
    """Build an FP16 graph for SM80 at `batch_size`, and return its layers and activation memory."""
    trt = _load_tensorrt_rtx()
    trt.build_plan(graph_path, shapes, [batch_size], FP16, capability="SM80")
    log_text = "\n".join(trt.messages)
    layers = [
        Layer(
            name, kind, *(_parse_tensors(tensor_list, batch_size) for tensor_list in tensor_lists)
        )
        for name, kind, *tensor_lists in _LAYER_PATTERN.findall(log_text)
    ]
    (activation_bytes,) = re.findall(r"Total Activation Memory: (\d+)", log_text)
    return Build(layers, int(activation_bytes))


def _parse_tensors(tensor_list: str, batch_size: int) -> list[LoggedTensor]:
    tensors = []
    for name, dimensions, dtype in _TENSOR_PATTERN.findall(tensor_list):
        sizes = [int(size) for size in dimensions.split(",") if size]
        shape = tuple(batch_size if size == -1 else size for size in sizes)
        tensors.append(LoggedTensor(name, shape, dtype))
    return tensors
