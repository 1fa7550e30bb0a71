"""The correlation of two tiles' fine detail at every circular shift.

NumPy's FFT takes several times as long at this size, and holds the GIL for much of it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from hfi.kernels.cpu.cache import compile_kernel
from hfi.kernels.cpu.simd import LANES, Floats, load, store
from hfi.kernels.cpu.texture import select_by_rank

Spectrum = Floats  # (2, size, size): the real and the imaginary plane. size is a power of two


def compute_detail_spectrum(gray: NDArray[np.int16], size: int, clip_quantile: float) -> Spectrum:
    """Return the spectrum of the Laplacian at half resolution, padded or cropped to `size`.

    The Laplacian of the square `gray` is clipped at `clip_quantile` of its magnitudes, and then
    normalized to a mean of 0 and a norm of 1.
    """
    if size < LANES or size.bit_count() != 1:  # the FFT would write out of bounds
        raise ValueError(f"size must be a power of two, at least {LANES}; got {size}")
    half_side = len(gray) // 2
    half = np.empty((half_side, half_side), np.int16)
    laplacian = np.empty((half_side - 4, half_side - 4), np.int16)
    magnitudes, values = np.empty_like(laplacian), np.zeros((2, size, size), np.float32)
    _fill_laplacian(gray, half, laplacian, magnitudes)
    _fill_normalized(laplacian, magnitudes.ravel(), clip_quantile, values[0])
    return np.asarray(_compute_fft(values.ravel(), size))


@compile_kernel
def _fill_laplacian(
    gray: NDArray[np.int16],
    half: NDArray[np.int16],
    laplacian: NDArray[np.int16],
    magnitudes: NDArray[np.int16],
) -> None:
    for y in range(len(half)):
        upper, lower = gray[2 * y], gray[2 * y + 1]
        for x in range(len(half)):
            half[y, x] = upper[2 * x] + upper[2 * x + 1] + lower[2 * x] + lower[2 * x + 1]
    for y in range(len(laplacian)):
        above, line, below = half[y], half[y + 2], half[y + 4]
        for x in range(len(laplacian)):
            value = 4 * line[x + 2] - line[x] - line[x + 4] - above[x + 2] - below[x + 2]
            laplacian[y, x], magnitudes[y, x] = value, abs(value)


@compile_kernel
def _fill_normalized(
    laplacian: NDArray[np.int16],
    magnitudes: NDArray[np.int16],
    clip_quantile: float,
    target: NDArray[np.float32],
) -> None:
    position = clip_quantile * (len(magnitudes) - 1)
    rank = int(position)
    low, high = select_by_rank(magnitudes, rank), select_by_rank(magnitudes, rank + 1)
    limit = low + (high - low) * (position - rank)

    def clip_value(value: float) -> float:
        value = value if value < limit else limit
        return value if value > -limit else -limit

    total = square_total = 0.0
    for y in range(len(laplacian)):
        for x in range(len(laplacian)):
            value = clip_value(laplacian[y, x])
            total, square_total = total + value, square_total + value * value
    mean = total / len(magnitudes)
    gain = 1 / (math.sqrt(abs(square_total - total * mean)) + 1e-6)
    side = len(laplacian) if len(laplacian) < len(target) else len(target)
    for y in range(side):
        for x in range(side):
            target[y, x] = (clip_value(laplacian[y, x]) - mean) * gain


@compile_kernel
def compute_peak_correlation(a: Spectrum, b: Spectrum, size: int, min_shift: int) -> float:
    """Return the maximum over the shifts of at least `min_shift` along either axis."""
    plane, product = size * size, np.empty(len(a), np.float32)
    for i in range(0, plane, LANES):
        a_real, a_imaginary = load(a, i), load(a, plane + i)
        b_real, b_imaginary = load(b, i), load(b, plane + i)
        store(product, i, a_real * b_real + a_imaginary * b_imaginary)
        store(product, plane + i, a_imaginary * b_real - a_real * b_imaginary)
    # The forward transform differs from the inverse only in scale and in the sign of the shifts.
    correlation, peak = _compute_fft(product, size), 0.0
    for y in range(size):
        for x in range(size):
            value = correlation[np.uint64(y * size + x)]
            if value > peak and (
                min_shift <= y <= size - min_shift or min_shift <= x <= size - min_shift
            ):
                peak = value
    return peak / plane


@compile_kernel
def _compute_fft(values: Spectrum, size: int) -> Spectrum:
    """Return the transposed 2D transform, by Stockham's algorithm. It overwrites `values`."""
    plane, scratch = size * size, np.empty(len(values), np.float32)
    for axis in range(2):
        if axis:
            for y in range(size):
                for x in range(size):
                    source, target = x * size + y, y * size + x
                    scratch[np.uint64(target)] = values[np.uint64(source)]
                    scratch[np.uint64(plane + target)] = values[np.uint64(plane + source)]
            values, scratch = scratch, values
        run = size  # a butterfly combines two runs of whole rows, so all columns advance at once
        while run < plane:
            for start in range(0, plane // 2, run):
                angle = -2 * math.pi * start / plane
                cosine, sine = math.cos(angle), math.sin(angle)
                for i in range(start, start + run, LANES):
                    a_real, a_imaginary = load(values, i), load(values, plane + i)
                    j = i + plane // 2
                    b_real, b_imaginary = load(values, j), load(values, plane + j)
                    real, imaginary = a_real - b_real, a_imaginary - b_imaginary
                    store(scratch, start + i, a_real + b_real)
                    store(scratch, plane + start + i, a_imaginary + b_imaginary)
                    store(scratch, start + run + i, real * cosine - imaginary * sine)
                    store(scratch, plane + start + run + i, real * sine + imaginary * cosine)
            values, scratch, run = scratch, values, 2 * run
    return values
