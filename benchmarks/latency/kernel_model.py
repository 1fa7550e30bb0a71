"""The FLOPs and memory traffic of the torch backend's CUDA kernels, for the roofline model."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.base import Algorithm, Gpu
from hfi.kernels.cuda.conv.narrow import NarrowInput, NarrowOutput
from hfi.kernels.cuda.conv.selection import ALGORITHMS
from hfi.kernels.layers import Activation, Norm
from hfi.kernels.winograd import count_tiles
from hfi.models.conv_shapes import ShapeRecorder
from hfi.models.stage import Stage

_FP16_BYTES = 2


class Kernel(NamedTuple):
    flops: float
    traffic_bytes: float
    is_fp32: bool = False


class Roofline(NamedTuple):
    """A GPU by its datasheet. An FP32 product is counted at TF32's rate, which is half."""

    gpu: Gpu
    fp16_flops_per_second: float
    bytes_per_second: float

    def compute_seconds(self, kernels: list[Kernel]) -> float:
        """Each kernel takes the longer of its arithmetic and its traffic."""
        return sum(
            max(
                kernel.flops * (2 if kernel.is_fp32 else 1) / self.fp16_flops_per_second,
                kernel.traffic_bytes / self.bytes_per_second,
            )
            for kernel in kernels
        )


def list_stage_kernels(
    stage: Stage, size: int, batch_size: int, max_tile_size: int, roofline: Roofline
) -> list[Kernel]:
    """One call's kernels, with the algorithm that the model finds fastest for each layer."""
    recorder = _KernelRecorder(batch_size)
    recorder.record_stage(stage, size)
    for shape in recorder.shapes:
        candidates = [
            _list_conv_kernels(algorithm, shape, batch_size)
            for algorithm in ALGORITHMS.values()
            if algorithm.is_supported(shape, roofline.gpu)
            and algorithm.winograd_tile_size <= max_tile_size
        ]
        recorder.kernels += min(candidates, key=roofline.compute_seconds)
    return recorder.kernels


def _list_conv_kernels(algorithm: Algorithm, shape: ConvShape, batch_size: int) -> list[Kernel]:
    """For a GPU without Hopper's kernel."""
    pixel_count, geometry = batch_size * shape.height * shape.width, shape.geometry
    input_bytes = _FP16_BYTES * pixel_count * shape.in_channels
    output_bytes = _FP16_BYTES * batch_size * math.prod(shape.output_shape)
    residual_bytes = output_bytes * shape.has_residual
    if tile_size := algorithm.winograd_tile_size:
        point_count = (tile_size + 2) ** 2
        row_count = batch_size * math.prod(count_tiles(shape, tile_size)) * point_count
        product_channels = shape.out_channels * geometry.upsample_factor**2
        transformed_bytes = _FP16_BYTES * row_count * shape.in_channels
        product_bytes = _FP16_BYTES * row_count * product_channels
        weight_bytes = _FP16_BYTES * point_count * shape.in_channels * product_channels
        flops = 2 * row_count * shape.in_channels * product_channels
        return [
            Kernel(0, input_bytes + transformed_bytes),
            Kernel(flops, transformed_bytes + weight_bytes + product_bytes),
            Kernel(0, product_bytes + residual_bytes + output_bytes),
        ]
    weight_count = geometry.kernel_size**2 * shape.in_channels * shape.out_channels
    flops = 2 * weight_count * pixel_count // geometry.downsample_factor**2
    if isinstance(algorithm, NarrowOutput):
        plane_bytes = 4 * 27 * pixel_count
        return [Kernel(flops, input_bytes + plane_bytes), Kernel(0, plane_bytes + output_bytes)]
    kernels = [Kernel(0, 2 * input_bytes)] * (shape.has_norm + bool(geometry.end_padding))
    kernels.append(Kernel(flops, input_bytes + _FP16_BYTES * weight_count + output_bytes))
    if not isinstance(algorithm, NarrowInput):
        kernels.append(Kernel(0, 2 * output_bytes + residual_bytes))
    return kernels


class _KernelRecorder(ShapeRecorder):
    """Also records the kernels of the operations other than convolution."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []
        self._batch_size = batch_size

    def _add_kernel(self, fp16_element_count: float, flops: float = 0) -> None:
        traffic_bytes = _FP16_BYTES * fp16_element_count
        self.kernels.append(Kernel(self._batch_size * flops, self._batch_size * traffic_bytes))

    def apply_norm(self, x: Activation, norm: Norm, latent: Tensor | None = None) -> Tensor:
        self._add_kernel(2 * x.values.numel())
        return super().apply_norm(x, norm, latent)

    def compute_attention(self, queries: Tensor, x: Tensor) -> Tensor:
        logit_count = x[0, 0].numel() ** 2
        flops = 2 * logit_count * x.shape[1]
        self._add_kernel(2 * x.numel() + 2 * logit_count, flops)
        self._add_kernel(3 * logit_count)
        self._add_kernel(2 * x.numel() + logit_count, flops)
        return torch.empty_like(x)

    def apply_max_pool(self, x: Tensor) -> Tensor:
        self._add_kernel(1.25 * x.numel())
        return super().apply_max_pool(x)

    def compute_lpips(self, a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
        self._add_kernel(2 * a.numel())
        return super().compute_lpips(a, b, weight)
