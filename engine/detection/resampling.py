"""Cuts a tile from an image, at another scale."""

from collections.abc import Sequence

import numpy as np

from hfi.detection.tiles import Pixels
from hfi.kernels.cpu.pixels import LANCZOS_RADIUS, resample_rows


def resample_box(pixels: Pixels, box: Sequence[float], side: int, scale: float) -> Pixels:
    """Return a new (side, side, 3) array, as Pillow's Lanczos filter would compute it.

    `scale` is the number of source pixels for each result pixel, along the axis that has more.
    """
    left, top, right, bottom = box
    if right - left == bottom - top == side:
        return pixels[int(top) : int(bottom), int(left) : int(right)].copy()
    margin = LANCZOS_RADIUS * max(scale, 1) + 1
    x, y = max(int(left - margin), 0), max(int(top - margin), 0)
    padded = pixels[y : int(bottom + margin), x : int(right + margin)]
    height, width = padded.shape[:2]

    def resample_vertically(source: Pixels) -> Pixels:
        return _resample_first_axis(source, top - y, min(bottom - y, height), side)

    def resample_horizontally(source: Pixels) -> Pixels:
        columns = source.transpose(1, 2, 0)
        columns = _resample_first_axis(columns, left - x, min(right - x, width), side)
        return columns.transpose(2, 0, 1)

    # Each pass rounds, so their order affects the result. This is the order of Pillow 13.
    if height - side > 2 * max(width - side, 0):
        return resample_horizontally(resample_vertically(padded)).copy()
    return resample_vertically(resample_horizontally(padded))


def _resample_first_axis(source: Pixels, start: float, end: float, length: int) -> Pixels:
    target = np.empty((length, *source.shape[1:]), np.uint8)
    rows = source.copy().reshape(len(source), -1)
    resample_rows(rows, np.float32(start), np.float32(end), target.reshape(length, -1))
    return target
