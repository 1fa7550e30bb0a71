"""Direct convolution, for the cases that Winograd does not cover: 1x1, and 3x3 with stride 2."""

import numpy as np
from numpy.typing import NDArray

from hfi.kernels.cpu.cache import compile_kernel
from hfi.kernels.cpu.conv_io import ConvInput, ConvOutput, read_pixel, write_patch
from hfi.kernels.cpu.gemm import BLOCK_ROWS, PANEL_WIDTH, run_gemm
from hfi.kernels.cpu.simd import LANES, Floats

PIXEL_BLOCK_SIZE = 16 * BLOCK_ROWS  # pixels computed together


def compute_scratch_length(channels: int, panel_count: int) -> int:
    return PIXEL_BLOCK_SIZE * (channels + LANES + panel_count * PANEL_WIDTH) + 3 * LANES


@compile_kernel
def run_conv(
    k: int,
    stride: int,
    source: ConvInput,
    weight: Floats,
    target: ConvOutput,
    first_block: int,
    block_count: int,
    first_panel: int,
    last_panel: int,
    scratch: Floats,
    moments: NDArray[np.float64],
) -> None:
    """Compute panels [first_panel, last_panel) of `block_count` pixel blocks from `first_block`.

    `weight` is (panels, k, k, channels, PANEL_WIDTH).
    """
    channels, width, pixel_count = source.channels, target.width, target.height * target.width
    input_stride = channels + LANES
    sum_offset = PIXEL_BLOCK_SIZE * input_stride - first_panel * PIXEL_BLOCK_SIZE * PANEL_WIDTH
    reduce_scratch = scratch[sum_offset + last_panel * PIXEL_BLOCK_SIZE * PANEL_WIDTH :]
    for block in range(first_block, first_block + block_count):
        n, start = divmod(
            block * PIXEL_BLOCK_SIZE, -(-pixel_count // PIXEL_BLOCK_SIZE) * PIXEL_BLOCK_SIZE
        )
        block_length = min(PIXEL_BLOCK_SIZE, pixel_count - start)
        for tap in range(k * k):
            for i in range(block_length):
                y, x = divmod(start + i, width)
                read_pixel(
                    source,
                    n,
                    y * stride + tap // k,
                    x * stride + tap % k,
                    scratch,
                    i * input_stride,
                )
            for panel in range(first_panel, last_panel):
                weight_offset = (panel * k * k + tap) * channels * PANEL_WIDTH
                out_offset = sum_offset + panel * PIXEL_BLOCK_SIZE * PANEL_WIDTH
                run_gemm(scratch, np.intp(0), input_stride, weight, weight_offset,
                         scratch, out_offset, np.intp(PANEL_WIDTH),
                         block_length, channels, tap > 0)  # fmt: skip
        for i in range(0, block_length, LANES):
            for panel in range(first_panel, last_panel):
                write_patch(
                    target, n, start + i, np.intp(1), min(LANES, block_length - i),
                    panel * PANEL_WIDTH, scratch,
                    sum_offset + (panel * PIXEL_BLOCK_SIZE + i) * PANEL_WIDTH, np.intp(0),
                    moments, reduce_scratch,
                )  # fmt: skip
