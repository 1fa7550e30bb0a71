"""A convolution's fused prologue (norm, SiLU, upsampling) and epilogue (bias, residual, ReLU)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hfi.kernels.cpu.cache import compile_kernel
from hfi.kernels.cpu.gemm import PANEL_WIDTH
from hfi.kernels.cpu.simd import (
    LANES,
    Floats,
    exp,
    load,
    maximum,
    prefetch,
    splat,
    store,
    store_nontemporal,
)


class ConvInput(NamedTuple):
    values: Floats  # (N, height, width, channels)
    height: int
    width: int
    channels: int
    affine: Floats  # (N, 2, channels): the norm as a gain and a bias. Empty for no norm
    silu: bool
    upsample_shift: int  # 1 reads the image as if it were upsampled 2x


class ConvOutput(NamedTuple):
    values: Floats  # (N, height, width, channels), starting on a cache line
    height: int
    width: int
    channels: int
    bias: Floats
    residual: Floats  # like `values`, or empty
    relu: bool


@compile_kernel(inline="always")
def read_pixel(source: ConvInput, n: int, y: int, x: int, out: Floats, out_offset: int) -> None:
    """Write one pixel's normalized, activated channels to `out`; zeros outside the image."""
    channels, values, affine = source.channels, source.values, source.affine
    y, x = y >> source.upsample_shift, x >> source.upsample_shift
    start = ((n * source.height + y) * source.width + x) * channels
    prefetch_start = start + 2 * channels
    if y < 0 or x < 0 or y >= source.height or x >= source.width:
        for c in range(0, channels, LANES):
            store(out, out_offset + c, splat(0))
    elif len(affine) == 0:
        for c in range(0, channels, LANES):
            prefetch(values, prefetch_start + c)
            store(out, out_offset + c, load(values, start + c))
    else:
        gain_start, bias_start = 2 * n * channels, (2 * n + 1) * channels
        for c in range(0, channels, LANES):
            prefetch(values, prefetch_start + c)
            gain, bias = load(affine, gain_start + c), load(affine, bias_start + c)
            v = load(values, start + c) * gain + bias
            store(out, out_offset + c, v / (exp(0 - v) + 1) if source.silu else v)


@compile_kernel
def write_patch(
    target: ConvOutput,
    n: int,
    pixel: int,
    rows: int,
    columns: int,
    first_channel: int,
    patch: Floats,
    patch_offset: int,
    row_stride: int,
    moments: NDArray[np.float64],
    scratch: Floats,
) -> None:
    """Apply the epilogue to one panel of a patch whose top left is `pixel` of image `n`.

    Adds each channel's sum and sum of squares to `moments` (N, 2, channels). FP32 accumulates only
    differences from the patch's first value, so a large mean does not reduce precision.
    """
    values, residual, channels = target.values, target.residual, target.channels
    base_offset = (n * target.height * target.width + pixel) * channels + first_channel
    for c in range(0, min(PANEL_WIDTH, channels - first_channel), LANES):
        bias = load(target.bias, first_channel + c)
        pivot = sums = squares = splat(0)
        for y in range(rows):
            for x in range(columns):
                offset = base_offset + (y * target.width + x) * channels + c
                v = load(patch, patch_offset + y * row_stride + x * PANEL_WIDTH + c) + bias
                if len(residual):
                    v = v + load(residual, offset)
                if target.relu:
                    v = maximum(v, 0)
                store_nontemporal(values, offset, v)
                if x == 0 and y == 0:
                    pivot = v
                v = v - pivot
                sums, squares = sums + v, squares + v * v
        store(scratch, 0, pivot)
        store(scratch, LANES, sums)
        store(scratch, 2 * LANES, squares)
        for lane in range(LANES):
            p, s = np.float64(scratch[lane]), np.float64(scratch[LANES + lane])
            channel = np.uintp(first_channel + c + lane)
            moments[n, 0, channel] += s + rows * columns * p
            moments[n, 1, channel] += scratch[2 * LANES + lane] + (2 * s + rows * columns * p) * p
