"""The transform matrices of Winograd convolutions, for the CPU and the CUDA kernels.

Along one axis, F(m, r) computes m outputs of an r-tap filter `g` from m + r - 1 inputs `d` as
`output @ ((weight @ g) * (input @ d))`. That takes one multiplication for each interpolation point.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.layers import Conv
from hfi.kernels.ops import merge_upsampling_taps

Matrix = NDArray[np.float64]

# The output tile size of a 3-tap filter -> the interpolation points, besides infinity, as 0 and
# then pairs of p and -p. Among such sets, these amplify rounding errors least.
POINTS = {
    4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
    6: (0, 1, -1, 1 / 2, -1 / 2, 2, -2),
    8: (0, 1, -1, 3 / 8, -3 / 8, 5 / 4, -5 / 4, 5 / 2, -5 / 2),
}
FP16_TILE_SIZES = (4, 6)
_MIN_FP16_CHANNELS = 128  # below this, the transforms cost more than the products save
FP16_CHANNEL_MULTIPLE = 64


class Transforms(NamedTuple):
    input: Matrix  # (points, points)
    weight: Matrix  # (points, taps)
    output: Matrix  # (points - taps + 1, points)


@cache
def compute_transforms(tile_size: int, tap_count: int = 3) -> Transforms:
    """The matrices for `POINTS[tile_size]`. With 2 taps, the same points give one more output."""
    point_count = tile_size + 2

    def evaluate_polynomial(term_count: int) -> Matrix:
        finite = np.vander(POINTS[tile_size], term_count, increasing=True)
        return np.vstack([finite, np.eye(term_count)[-1]])

    return Transforms(
        input=np.linalg.inv(evaluate_polynomial(point_count)).T.round(12),
        weight=evaluate_polynomial(tap_count),
        output=evaluate_polynomial(point_count - tap_count + 1).T,
    )


@cache
def compute_fp16_transforms(tile_size: int, is_upsampling: bool) -> Transforms:
    """`compute_transforms`, scaled so that the matrix product's operands stay in FP16's range.

    Input rows have unit L1 norm, so no transformed value exceeds the largest input. Weight rows
    have unit L2 norm. The output transform, which runs in FP32, undoes both scales.
    """
    exact = compute_transforms(tile_size, 2 if is_upsampling else 3)
    input_norms = np.abs(exact.input).sum(1, keepdims=True)
    weight_norms = np.linalg.norm(exact.weight, axis=1, keepdims=True)
    output = exact.output * (input_norms * weight_norms).T
    return Transforms(exact.input / input_norms, exact.weight / weight_norms, output)


def supports_fp16(shape: ConvShape) -> bool:
    """Whether a layer is a candidate for Winograd in FP16."""
    channels = shape.in_channels, shape.out_channels
    return (
        shape.kernel_size == 3
        and shape.kind != "down"
        and not shape.has_relu
        and all(c >= _MIN_FP16_CHANNELS and c % FP16_CHANNEL_MULTIPLE == 0 for c in channels)
    )


def count_tiles(shape: ConvShape, tile_size: int) -> tuple[int, int]:
    """Rows and columns. An upsampling layer has 2 taps, so one more output for each tile."""
    extra = int(shape.kind == "up")
    rows, columns = (
        math.ceil((n + extra) / (tile_size + extra)) for n in (shape.height, shape.width)
    )
    return rows, columns


def transform_fp16_weights(conv: Conv, tile_size: int) -> tuple[Tensor, Tensor]:
    """A stored convolution -> FP16 (points^2, phases * out, in), and each row's FP32 scale.

    An upsampling convolution becomes a 2x2 convolution of the small image, padded by 1, with four
    phases: at position (y, x), phase (p, q) is output pixel (2y - 1 + p, 2x - 1 + q).
    """
    weight = conv.weight
    if conv.kind == "up":
        # Phase 0 reads the merged taps 2 and 0, and phase 1 reads 3 and 1.
        merged = merge_upsampling_taps(weight).unflatten(2, (2, 2)).unflatten(4, (2, 2))
        weight = merged.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
    # Unit norm keeps a row out of FP16's subnormal range.
    scale = weight.flatten(1).norm(dim=1).clamp(min=1e-20)
    matrix = compute_fp16_transforms(tile_size, conv.kind == "up").weight
    taps = (weight / scale[:, None, None, None]).flatten(0, 1).flatten(1)
    transformed = weight.new_tensor(np.kron(matrix, matrix)) @ taps.T
    return transformed.to(torch.float16).unflatten(1, weight.shape[:2]), scale.float()
