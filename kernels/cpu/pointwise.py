"""The elementwise and pooling kernels that are not fused into a convolution."""

import numpy as np

from hfi.kernels.cpu.cache import compile_kernel
from hfi.kernels.cpu.conv_io import ConvInput, read_pixel
from hfi.kernels.cpu.simd import LANES, Floats, exp, load, maximum, store
from hfi.kernels.ops import LPIPS_EPS


@compile_kernel
def apply_norm(
    source: ConvInput,
    modulation: Floats,
    upsample_factor: int,
    silu: bool,
    out: Floats,
    first_row: int,
    row_count: int,
) -> None:
    """`modulation` is empty, or (N, h, w, 2, channels), smaller by `upsample_factor`."""
    channels, width = source.channels, source.width
    for row in range(first_row, first_row + row_count):
        n, y = divmod(row, source.height)
        for x in range(width):
            out_offset = (row * width + x) * channels
            modulation_offset = (
                (row // upsample_factor * width + x) // upsample_factor * 2 * channels
            )
            read_pixel(source, n, y, x, out, out_offset)
            for c in range(0, channels, LANES):
                v = load(out, out_offset + c)
                if len(modulation):
                    gain = load(modulation, modulation_offset + c)
                    v = v * gain + load(modulation, modulation_offset + channels + c)
                store(out, out_offset + c, v / (exp(0 - v) + 1) if silu else v)


@compile_kernel
def apply_max_pool(source: ConvInput, out: Floats, first_row: int, row_count: int) -> None:
    x, channels, width = source.values, source.channels, source.width
    for row in range(first_row, first_row + row_count):
        n, y = divmod(row, source.height // 2)
        for column in range(width // 2):
            upper = ((n * source.height + 2 * y) * width + 2 * column) * channels
            lower, out_offset = upper + width * channels, (row * (width // 2) + column) * channels
            for c in range(0, channels, LANES):
                a = maximum(load(x, upper + c), load(x, upper + channels + c))
                b = maximum(load(x, lower + c), load(x, lower + channels + c))
                store(out, out_offset + c, maximum(a, b))


@compile_kernel(fastmath={"reassoc"})
def compute_lpips(
    a: Floats, b: Floats, weight: Floats, out: Floats, first_pixel: int, pixel_count: int
) -> None:
    channels, eps = len(weight), np.float32(LPIPS_EPS)
    for pixel in range(first_pixel, first_pixel + pixel_count):
        u, v = a[pixel * channels :], b[pixel * channels :]
        u_norm2 = v_norm2 = distance = np.float32(0)
        for c in range(channels):
            u_norm2 += u[c] * u[c]
            v_norm2 += v[c] * v[c]
        u_scale = np.float32(1) / (np.sqrt(u_norm2) + eps)
        v_scale = np.float32(1) / (np.sqrt(v_norm2) + eps)
        for c in range(channels):
            difference = u[c] * u_scale - v[c] * v_scale
            distance += difference * difference * weight[c]
        out[pixel] = distance
