"""Copies and resamples 8-bit pixels. Pillow holds the GIL for a part of each."""

import math

import numpy as np
from numpy.typing import NDArray

from hfi.kernels.cpu.cache import compile_kernel

LANCZOS_RADIUS = 3
_WEIGHT_BITS = 22  # of a weight's fraction. With a sample's 8 bits, a sum fits in 32


@compile_kernel
def pack_rgb(padded: NDArray[np.uint8], pixels: NDArray[np.uint8]) -> None:
    """Flat RGBX -> flat RGB."""
    for i in range(len(pixels) // 3):
        for channel in range(3):
            pixels[3 * i + channel] = padded[4 * i + channel]


@compile_kernel
def resample_rows(
    source: NDArray[np.uint8], start: np.float32, end: np.float32, target: NDArray[np.uint8]
) -> None:
    """Fill `target` with the interval from `start` to `end` of the rows of `source`.

    This is one Lanczos pass, with the same fixed-point rounding as Pillow's.
    """

    def compute_sinc(x: float) -> float:
        return math.sin(x * math.pi) / (x * math.pi) if x else 1.0

    scale = np.float64(end - start) / len(target)
    stretch = scale if scale > 1 else 1.0
    radius = LANCZOS_RADIUS * stretch
    weights, sums = np.empty(len(source)), np.empty(source.shape[1], np.int32)
    for row in range(len(target)):
        center = start + (row + 0.5) * scale
        first, stop = int(center - radius + 0.5), int(center + radius + 0.5)
        taps = range(first if first > 0 else 0, stop if stop < len(source) else len(source))
        total = 0.0
        for tap in taps:
            x = (tap - center + 0.5) * (1 / stretch)
            weights[tap] = compute_sinc(x) * compute_sinc(x / LANCZOS_RADIUS)
            total += weights[tap]
        for i in range(len(sums)):
            sums[i] = 1 << _WEIGHT_BITS - 1
        for tap in taps:
            scaled = weights[tap] / total * (1 << _WEIGHT_BITS)
            weight = np.int32(scaled + math.copysign(0.5, scaled))
            for i in range(len(sums)):
                sums[i] += weight * source[tap, i]
        for i in range(len(sums)):
            value = np.int32(sums[i] >> _WEIGHT_BITS)
            target[row, i] = 0 if value < 0 else 255 if value > 255 else value
