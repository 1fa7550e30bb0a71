"""Local features of an image's grain, whose means vary with the position in a decoder's grid.

Each pixel has two groups of derivative filter responses, over 3x3 and 5x5 px. A group is divided
by its norm, so that strong edges do not dominate. The features are the log of each norm, single
responses, and products of two.
"""

import numpy as np
from numpy.typing import NDArray

from hfi.kernels.cpu.cache import compile_kernel

MARGIN = 2  # pixels at each edge that have no features

# Derivatives of order 0, 1 and 2, over 3 px and then over 5 px.
_TAPS = np.array(
    [
        np.array([0, 1, 1, 1, 0]) / 3**0.5,
        np.array([0, -1, 0, 1, 0]) / 2**0.5,
        np.array([0, 1, -2, 1, 0]) / 6**0.5,
        np.array([1, 4, 6, 4, 1]) / 16,
        np.array([-1, -2, 0, 2, 1]) / 4,
        np.array([1, 0, -2, 0, 1]) / 2,
    ],
    np.float32,
)
# Response -> (horizontal taps, vertical taps, gain). The gains equalize a photograph's responses.
_RESPONSES = {
    "x": (1, 0, 0.25),
    "y": (0, 1, 0.25),
    "xx": (2, 0, 0.7),
    "yy": (0, 2, 0.7),
    "xy": (1, 1, 0.7),
    "xxy": (2, 1, 1.5),
    "xyy": (1, 2, 1.5),
    "xxyy": (2, 2, 2.0),
    "X": (4, 3, 0.4),
    "Y": (3, 4, 0.4),
    "XX": (5, 3, 1.0),
    "YY": (3, 5, 1.0),
}
_HORIZONTAL_TAPS = np.array([_TAPS[i] * gain for i, _, gain in _RESPONSES.values()], np.float32)
_VERTICAL_INDICES = np.array([index for _, index, _ in _RESPONSES.values()])
_GROUP_BOUNDS = 0, 8, 12
_MIN_ENERGIES = np.array([0.7, 0.2], np.float32)  # added to each group's squared norm
_ONE_BITS, _LOG_SCALE = np.int32(127 << 23), np.float32(2**-23)
_FACTOR_NAMES = (*_RESPONSES, "log", "LOG", "1")
# Each feature is a product of two factors. Capitals denote the 5x5 group.
FEATURE_NAMES = (
    *("log*1", "LOG*1", "xx*1", "yy*1", "xy*1", "xxyy*1", "XX*1", "YY*1", "x*x", "y*y", "xx*xx"),
    *("yy*yy", "x*xx", "y*yy", "xx*yy", "XX*XX", "YY*YY", "X*XX", "Y*YY", "xy*xy", "xxy*xxy"),
    *("xyy*xyy", "x*xyy", "y*xxy", "xx*xxyy", "yy*xxyy", "xxy*xxyy", "xyy*xxyy", "xy*xxy"),
    *("xy*xyy", "xx*xxy", "yy*xyy"),
)
FEATURE_COUNT = len(FEATURE_NAMES)
_FACTOR_INDICES = np.array(
    [[_FACTOR_NAMES.index(factor) for factor in name.split("*")] for name in FEATURE_NAMES]
)


@compile_kernel(fastmath=True)
def compute_grain_features(
    plane: NDArray[np.float32], maps: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the features' sums over each column, (FEATURE_COUNT, w), and over each row.

    `maps` is (count, h, w), and receives the first `count` features of each pixel. h and w are the
    sides of `plane` without MARGIN at each edge.
    """
    height, width = plane.shape[0] - 2 * MARGIN, plane.shape[1] - 2 * MARGIN
    column_sums = np.zeros((FEATURE_COUNT, width), np.float32)
    row_sums = np.empty((FEATURE_COUNT, height), np.float32)
    filtered = np.empty((len(_TAPS), plane.shape[1]), np.float32)
    factors = np.ones((len(_FACTOR_NAMES), width), np.float32)
    energy = np.empty(width, np.float32)
    energy_bits, flat_plane = energy.view(np.int32), plane.reshape(-1)
    for y in range(height):
        for i in range(len(_TAPS)):
            _apply_taps(flat_plane, y * plane.shape[1], plane.shape[1], _TAPS[i], filtered[i])
        for group in range(2):
            for x in range(width):
                energy[x] = _MIN_ENERGIES[group]
            for i in range(_GROUP_BOUNDS[group], _GROUP_BOUNDS[group + 1]):
                _apply_taps(filtered[_VERTICAL_INDICES[i]], 0, 1, _HORIZONTAL_TAPS[i], factors[i])
                for x in range(width):
                    energy[x] += factors[i, x] * factors[i, x]
            for x in range(width):  # a float's bits are a piecewise linear log2
                log_energy = np.float32(np.int32(energy_bits[x] - _ONE_BITS)) * _LOG_SCALE
                factors[_GROUP_BOUNDS[2] + group, x] = log_energy
            for x in range(width):
                energy[x] = np.float32(1) / np.sqrt(energy[x])
            for i in range(_GROUP_BOUNDS[group], _GROUP_BOUNDS[group + 1]):
                for x in range(width):
                    factors[i, x] *= energy[x]
        for i in range(FEATURE_COUNT):
            first, second = _FACTOR_INDICES[i, 0], _FACTOR_INDICES[i, 1]
            row_sum = np.float32(0)
            for x in range(width):
                feature = factors[first, x] * factors[second, x]
                column_sums[i, x] += feature
                row_sum += feature
            row_sums[i, y] = row_sum
            if i < len(maps):
                for x in range(width):
                    maps[i, y, x] = factors[first, x] * factors[second, x]
    return column_sums, row_sums


@compile_kernel(fastmath=True)
def _apply_taps(
    source: NDArray[np.float32],
    start: int,
    stride: int,
    taps: NDArray[np.float32],
    output: NDArray[np.float32],
) -> None:
    a, b, c, d, e = taps[0], taps[1], taps[2], taps[3], taps[4]
    step = np.uint64(stride)  # unsigned indices need no wraparound check, so the loop vectorizes
    for x in range(len(output)):
        i = np.uint64(start + x)
        j = i + step + step
        total = a * source[i] + b * source[i + step] + c * source[j] + d * source[j + step]
        output[x] = total + e * source[j + step + step]
