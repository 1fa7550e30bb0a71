"""Statistics of a gray image, whose pixels are the sum of three 8-bit channels.

Inner loops start at 0, since an index that may be negative prevents vectorization. Python allocates
the multidimensional arrays, since Numba takes longer to compile that than the loops.
"""

import numpy as np
from numpy.typing import NDArray

from hfi.kernels.cpu.cache import compile_kernel

_CELL_SIZE = 8
_STATISTIC_COUNT = 7
_PIXELS, _EQUAL_DOWN, _EQUAL_ACROSS, _GRAINY, _LAPLACIAN, _GRADIENT, _DETAIL = range(7)
_MIN_GRAIN_LAPLACIAN = 6  # a Laplacian of two 8-bit steps, in the sum of three channels
_LOG_GRADIENT = np.round(64 * np.log1p(np.arange(2 * 765 + 1) / 3)).astype(np.int32)


@compile_kernel
def sum_channels(pixels: NDArray[np.uint8]) -> NDArray[np.int16]:
    """Flat RGB -> flat gray, from 0 to 765."""
    gray = np.empty(len(pixels) // 3, np.int16)
    for i in range(len(gray)):
        gray[i] = np.int16(pixels[3 * i]) + pixels[3 * i + 1] + pixels[3 * i + 2]
    return gray


def compute_cell_sums(gray: NDArray[np.int16]) -> NDArray[np.int64]:
    """(H, W) -> (rows + 1, columns + 1, statistics), a summed-area table over 8 px cells.

    Every third row is read, which samples each row of a JPEG block equally often.
    """
    height, width = gray.shape
    rows, columns = -(-height // _CELL_SIZE), -(-width // _CELL_SIZE)
    table = np.zeros((rows + 1, columns + 1, _STATISTIC_COUNT), np.int64)
    _fill_cell_sums(gray, np.zeros((_STATISTIC_COUNT, columns * _CELL_SIZE), np.int32), table)
    return table


@compile_kernel
def _fill_cell_sums(
    gray: NDArray[np.int16], sums: NDArray[np.int32], table: NDArray[np.int64]
) -> None:
    """`sums` accumulates each statistic down each column of pixels."""
    height, width = gray.shape
    y = 1
    for row in range(table.shape[0]):
        while y < row * _CELL_SIZE and y < height - 1:
            above, line, below = gray[y - 1], gray[y], gray[y + 1]
            for left in range(width - 2):
                x, right = np.uint64(left + 1), np.uint64(left + 2)
                down, across = np.int32(below[x] - line[x]), np.int32(line[right] - line[x])
                laplacian = abs(np.int32(down + across + above[x] + line[left] - 2 * line[x]))
                gradient = np.uint32(abs(down) + abs(across))
                sums[_PIXELS, x] += 1
                sums[_EQUAL_DOWN, x] += down == 0
                sums[_EQUAL_ACROSS, x] += across == 0
                sums[_GRAINY, x] += laplacian >= _MIN_GRAIN_LAPLACIAN
                sums[_LAPLACIAN, x] += laplacian
                sums[_GRADIENT, x] += gradient
                sums[_DETAIL, x] += _LOG_GRADIENT[gradient]
            y += 3
        for statistic in range(table.shape[2]):
            total = 0
            for column in range(table.shape[1] - 1):
                for offset in range(_CELL_SIZE):
                    total += sums[statistic, np.uint64(column * _CELL_SIZE + offset)]
                table[row, np.uint64(column + 1), statistic] = total


@compile_kernel
def classify_boxes(
    table: NDArray[np.int64],
    boxes: NDArray[np.float64],
    limits: tuple[float, float, float],
    is_flat: NDArray[np.bool_],
    is_smooth: NDArray[np.bool_],
    detail: NDArray[np.float64],
) -> None:
    """Fill the last three arrays, for each (left, top, right, bottom) of `boxes`, in pixels."""

    def round_to_cell(position: float, cell_count: int) -> int:
        cell = round(position / _CELL_SIZE)
        return 0 if cell < 0 else cell_count if cell > cell_count else cell

    max_equal_fraction, min_grainy_fraction, min_sharpness = limits
    rows, columns, means = table.shape[0] - 1, table.shape[1] - 1, np.empty(_STATISTIC_COUNT)
    for i in range(len(boxes)):
        left, right = round_to_cell(boxes[i, 0], columns), round_to_cell(boxes[i, 2], columns)
        top, bottom = round_to_cell(boxes[i, 1], rows), round_to_cell(boxes[i, 3], rows)
        pixel_count = 1
        for k in range(_STATISTIC_COUNT):
            total = table[bottom, right, k] - table[top, right, k]
            total -= table[bottom, left, k] - table[top, left, k]
            if k == _PIXELS and total > 0:
                pixel_count = total
            means[k] = total / pixel_count
        is_flat[i] = (
            means[_EQUAL_DOWN] > max_equal_fraction or means[_EQUAL_ACROSS] > max_equal_fraction
        )
        is_blurred = means[_LAPLACIAN] < min_sharpness * means[_GRADIENT]
        is_smooth[i] = is_blurred or means[_GRAINY] < min_grainy_fraction
        detail[i] = means[_DETAIL]


@compile_kernel
def select_by_rank(values: NDArray[np.int16], rank: int) -> int:
    """Return `np.sort(values)[rank]` by bisection. No value may be negative."""
    result, step = 0, 1 << 14
    while step:
        limit, count = np.int16(result + step), np.int32(0)
        for i in range(len(values)):
            count = np.int32(count + (values[i] < limit))
        if count <= rank:
            result += step
        step //= 2
    return result


@compile_kernel
def find_longest_run(lines: NDArray[np.int16], max_uniform_range: int) -> tuple[int, int]:
    """Return the bounds of the first longest run of lines whose range exceeds the limit."""
    best_start = best_end = start = 0
    for index in range(len(lines)):
        low = high = lines[index, 0]
        for i in range(lines.shape[1]):
            value = lines[index, i]
            low, high = value if value < low else low, value if value > high else high
            if high - low > max_uniform_range:
                break
        if high - low <= max_uniform_range:
            start = index + 1
        elif index + 1 - start > best_end - best_start:
            best_start, best_end = start, index + 1
    return best_start, best_end
