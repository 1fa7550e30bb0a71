"""Tile geometry, and the texture filters that decide which tiles are testable.

Charts, text and blurred images are reconstructed almost perfectly, so their log ratios are mostly
noise. The filters identify them from pixel statistics, without running a network.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hfi.kernels.cpu.texture import (
    classify_boxes,
    compute_cell_sums,
    select_by_rank,
    sum_channels,
)

Pixels = NDArray[np.uint8]  # (H, W, 3)
GrayImage = NDArray[np.int16]  # (H, W): the sum of the channels
Box = tuple[int, int, int, int]  # left, top, right, bottom

# Of pixels that equal their neighbor. It is under 0.35 in photographs, including JPEGs.
_MAX_EQUAL_PIXEL_FRACTION = 0.4
_MIN_GRAINY_PIXEL_FRACTION = 0.3  # of pixels two 8-bit levels away from their neighbors
_MIN_TEXT_CONTRAST = 300  # in the sum of the channels
_MIN_SHARPNESS = 0.55  # mean |Laplacian| over mean |gradient|. Photographs: about 1.2


class Tiling(NamedTuple):
    """The tile geometry of an autoencoder whose latent has one cell for each `grid` pixels."""

    grid: int

    @property
    def size(self) -> int:
        """The tile size in pixels: 16 cells. With 8, the log ratios are three times as noisy."""
        return max(16 * self.grid, 128)

    @property
    def shift(self) -> int:
        """The moved view's offset. It is odd, to also misalign the decoder's finer inner grids."""
        return 3 * self.grid // 8 | 1

    @property
    def side(self) -> int:
        """The side of the square that contains both the unchanged and the moved view."""
        return self.size + self.shift

    def compute_boxes(
        self, size: tuple[int, int], stored_size: tuple[int, int]
    ) -> NDArray[np.float64]:
        """Return (tiles, 4): grid-aligned boxes that cover an image of `size` with little overlap.

        The coordinates are scaled to `stored_size`.
        """
        columns, rows = map(self._list_intervals, size, stored_size)
        boxes = np.empty((len(rows), len(columns), 4))
        if boxes.size:
            boxes[..., ::2], boxes.swapaxes(0, 1)[..., 1::2] = columns, rows
        return boxes.reshape(-1, 4)

    def _list_intervals(self, length: int, stored_length: int) -> list[tuple[float, float]]:
        grid, side, scale = self.grid, self.side, stored_length / length
        if length < side:
            return []
        starts = [0]
        if gap_count := round(length / self.size) - 1:
            step = (length - side) / gap_count
            positions = [i * step for i in range(gap_count)] + [length - side]
            starts = sorted({int(position) // grid * grid for position in positions})
        return [(start * scale, (start + side) * scale) for start in starts]


class Texture(NamedTuple):
    """One value for each tile."""

    is_flat: NDArray[np.bool_]  # mostly uniform color, as in a graphic or a page of text
    is_smooth: NDArray[np.bool_]  # blurred or enlarged
    detail: NDArray[np.float64]


class TextureMap:
    """A summed-area table of texture statistics. Classifying a tile takes four lookups."""

    def __init__(self, gray: GrayImage) -> None:
        self._summed_area_table = compute_cell_sums(np.ascontiguousarray(gray))

    def classify_tiles(self, boxes: NDArray[Any]) -> Texture:
        """`boxes` is (tiles, 4)."""
        count = len(boxes)
        texture = Texture(np.empty(count, bool), np.empty(count, bool), np.empty(count))
        limits = _MAX_EQUAL_PIXEL_FRACTION, _MIN_GRAINY_PIXEL_FRACTION, _MIN_SHARPNESS
        table, boxes = self._summed_area_table, np.ascontiguousarray(boxes, float)
        classify_boxes(table, boxes, limits, *texture)
        return texture


def compute_gray_image(pixels: Pixels) -> GrayImage:
    gray: GrayImage = sum_channels(pixels.ravel())
    return gray.reshape(pixels.shape[:2])


def is_smooth(gray: GrayImage) -> bool:
    boxes = np.array([[0, 0, gray.shape[1], gray.shape[0]]], float)
    return bool(TextureMap(gray).classify_tiles(boxes).is_smooth[0])


def is_printed_text(gray: GrayImage) -> bool:
    """Return whether `gray` has high contrast, with half of its pixels at one extreme.

    Scanner noise passes the `is_flat` filter, and printed text can lower both log ratios at once.
    """
    values = gray[::3, ::3].flatten()
    low, median, high = (select_by_rank(values, int(q * len(values))) for q in (0.02, 0.5, 0.98))
    contrast = high - low
    return bool(
        contrast > _MIN_TEXT_CONTRAST and min(high - median, median - low) < 0.05 * contrast
    )


def compute_overlap(box: Box, other: Box) -> float:
    """Return the fraction of the area of `box` that `other` covers."""
    (left, top, right, bottom), (other_left, other_top, other_right, other_bottom) = box, other
    if left >= other_right or other_left >= right or top >= other_bottom or other_top >= bottom:
        return 0.0
    width = min(right, other_right) - max(left, other_left)
    height = min(bottom, other_bottom) - max(top, other_top)
    return width * height / ((right - left) * (bottom - top))


def count_independent_tiles(boxes: Sequence[Box]) -> float:
    """Return the effective sample size: the number of disjoint tiles with the same variance."""
    total_overlap = sum(compute_overlap(box, other) for box in boxes for other in boxes)
    return len(boxes) ** 2 / total_overlap if boxes else 0.0
