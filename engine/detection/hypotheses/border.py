"""Removes a border, or the uniform background of a screenshot."""

import numpy as np

from hfi.detection.hypotheses.frame import Frame
from hfi.detection.tiles import GrayImage
from hfi.kernels.cpu.texture import find_longest_run

_MAX_UNIFORM_RANGE = 9  # of a uniform row or column, in the sum of three channels
_JPEG_RINGING_PIXELS = 16  # the distance that JPEG blocks spread an edge into the border
_MIN_SIDE = 192
_MAX_ITERATIONS = 4


def trim_border(frame: Frame) -> Frame | None:
    """Crop to the largest region without a uniform line. None if that is all of `frame`, or small.

    Rows and columns are cropped alternately, which also removes toolbars and adjacent text.
    """
    width, height = frame.size
    left, top, right, bottom = 0, 0, width, height
    for _ in range(_MAX_ITERATIONS):
        previous_box = left, top, right, bottom
        top, bottom = _find_longest_run(frame.gray[:, left:right], top, bottom)
        if bottom - top < _MIN_SIDE:
            return None
        left, right = _find_longest_run(frame.gray[top:bottom].T, left, right)
        if right - left < _MIN_SIDE:
            return None
        if (left, top, right, bottom) == previous_box:
            break
    if (left, top, right, bottom) == (0, 0, width, height):
        return None
    rows, columns = frame.gray[:, left:right], frame.gray[top:bottom].T
    top, bottom = _refine_edge(rows, top), height - _refine_edge(rows[::-1], height - bottom)
    left, right = _refine_edge(columns, left), width - _refine_edge(columns[::-1], width - right)
    return frame.apply_transform(lambda x: x[top:bottom, left:right], "trimming what surrounds it")


def _find_longest_run(lines: GrayImage, start: int, end: int) -> tuple[int, int]:
    """Return the bounds of the longest run of non-uniform lines in `lines[start:end]`."""
    run_start, run_end = find_longest_run(lines[start:end, ::7], _MAX_UNIFORM_RANGE)
    return start + run_start, start + run_end


def _refine_edge(lines: GrayImage, coarse_index: int) -> int:
    """Return the index of the first line with a large gradient, at or after `coarse_index`."""
    if coarse_index == 0:
        return 0
    gradients = np.abs(
        np.diff(lines[coarse_index - 1 : coarse_index + _JPEG_RINGING_PIXELS], axis=0)
    ).mean(1)
    return coarse_index + int((gradients >= gradients.max() / 2).argmax())
