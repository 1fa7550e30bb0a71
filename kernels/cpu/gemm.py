"""The GEMM microkernel of the CPU convolutions and attention."""

import numpy as np

from hfi.kernels.cpu.cache import compile_kernel
from hfi.kernels.cpu.simd import (
    HAS_AVX512,
    LANES,
    Floats,
    create_vector_intrinsics,
    prefetch,
    store,
)

PANEL_WIDTH = 64 if HAS_AVX512 else 32  # output channels that are computed together
BLOCK_ROWS = 6  # rows whose sums stay in registers: 24 of AVX-512's 32, 12 of AVX2's 16
_VECTOR_WIDTH = PANEL_WIDTH if HAS_AVX512 else LANES
_load, _splat = create_vector_intrinsics(_VECTOR_WIDTH)


def pack_panels(matrix: Floats) -> Floats:
    """(K, out) -> (panels, K, PANEL_WIDTH), zero-padded: the layout of `run_gemm`'s `b`."""
    if padding := -matrix.shape[1] % PANEL_WIDTH:
        matrix = np.pad(matrix, ((0, 0), (0, padding)))
    return matrix.reshape(len(matrix), -1, PANEL_WIDTH).transpose(1, 0, 2)


@compile_kernel
def run_gemm(
    a: Floats,
    a_offset: int,
    a_stride: int,
    b: Floats,
    b_offset: int,
    c: Floats,
    c_offset: int,
    c_stride: int,
    rows: int,
    depth: int,
    accumulate: bool,
) -> None:
    """c (rows, PANEL_WIDTH) = a (rows, depth) @ b (depth, PANEL_WIDTH), plus c if `accumulate`.

    `a` and `c` must be allocated for `rows` rounded up to a multiple of BLOCK_ROWS.
    """
    for row in range(0, rows, BLOCK_ROWS):
        i = a_offset + row * a_stride
        for column in range(0, PANEL_WIDTH, _VECTOR_WIDTH):
            o = c_offset + row * c_stride + column
            if accumulate:
                s0, s1, s2 = _load(c, o), _load(c, o + c_stride), _load(c, o + 2 * c_stride)
                s3, s4 = _load(c, o + 3 * c_stride), _load(c, o + 4 * c_stride)
                s5 = _load(c, o + 5 * c_stride)
            else:
                s0 = s1 = s2 = s3 = s4 = s5 = _splat(0)
            for line_start in range(0, depth, LANES):
                # The row stride is too large for the hardware prefetcher.
                for r in range(BLOCK_ROWS, 2 * BLOCK_ROWS):
                    prefetch(a, i + r * a_stride + line_start)
                for k in range(line_start, line_start + LANES):
                    w = _load(b, b_offset + k * PANEL_WIDTH + column)
                    # Unsigned indices skip Numba's check for negative ones.
                    s0 = s0 + w * a[np.uintp(i + k)]
                    s1 = s1 + w * a[np.uintp(i + k + a_stride)]
                    s2 = s2 + w * a[np.uintp(i + k + 2 * a_stride)]
                    s3 = s3 + w * a[np.uintp(i + k + 3 * a_stride)]
                    s4 = s4 + w * a[np.uintp(i + k + 4 * a_stride)]
                    s5 = s5 + w * a[np.uintp(i + k + 5 * a_stride)]
            store(c, o, s0)
            store(c, o + c_stride, s1)
            store(c, o + 2 * c_stride, s2)
            store(c, o + 3 * c_stride, s3)
            store(c, o + 4 * c_stride, s4)
            store(c, o + 5 * c_stride, s5)
