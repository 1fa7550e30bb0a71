"""One input image in any form -> the crops that are scored."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from hfi.inputs import arrays, samples
from hfi.inputs.declarations import Declaration

GRID_SIZE = 8  # the period of the decoder artifact in pixels; crop offsets are multiples of it
_CROP_MARGIN = 2 * GRID_SIZE  # for grid alignment, the shifted view and the bicubic kernel
_STRIP_PIXELS = 1 << 20  # pixels that are converted at a time


def compute_center_offset(length: int, size: int) -> int:
    return max(length - size, 0) // 2 // GRID_SIZE * GRID_SIZE


@dataclass(frozen=True, eq=False)
class DecodedImage:
    """The central region of an image, as 8-bit RGB. The rest is never converted or retained."""

    pixels: Tensor  # uint8 (rows, columns, 3), on the input's device
    left: int  # the offset of `pixels` in the image
    top: int
    width: int  # of the whole image
    height: int
    orientation: int = 1  # the EXIF orientation of the stored pixels
    declaration: Declaration = field(default_factory=Declaration)

    @classmethod
    def from_strips(
        cls, read_box: Callable[[samples.Box], Any], width: int, height: int, max_crop: int
    ) -> "DecodedImage":
        """Converts in strips, since a whole image in floats would be several times its size.

        The result may retain the array that `read_box` returns.
        """
        boxes = list(iterate_strips(width, height, max_crop))
        strips = [arrays.convert_to_rgb(read_box(box)) for box in boxes]
        left, top = boxes[0][:2]
        return cls(torch.cat(strips) if len(strips) > 1 else strips[0], left, top, width, height)

    def copy_center(self, max_crop: int) -> "DecodedImage":
        """A copy of the smallest region that covers any central crop of up to `max_crop` px."""
        left, top, right, bottom = _compute_retained_box(self.width, self.height, max_crop)
        if self.pixels.shape[:2] == (bottom - top, right - left):
            return self
        center = self.pixels[
            top - self.top : bottom - self.top, left - self.left : right - self.left
        ]
        return replace(self, pixels=center.clone(), left=left, top=top)

    def crop_center(self, size: int, side: int) -> Tensor:
        """The central crop of `size` px, upscaled if necessary, and extended to `side` px."""
        if min(self.width, self.height) >= size:
            return self.crop_square(
                compute_center_offset(self.width, size),
                compute_center_offset(self.height, size),
                side,
            )
        scale = size / min(self.width, self.height)
        width, height = round(self.width * scale), round(self.height * scale)
        left, top = compute_center_offset(width, size), compute_center_offset(height, size)
        right, bottom = min(left + side, width), min(top + side, height)
        # Only the crop's box is upscaled: all of a 1x10000 strip would be gigapixels.
        x0, x1 = (x * self.width / width - self.left for x in (left, right))
        y0, y1 = (y * self.height / height - self.top for y in (top, bottom))
        # Horizontal pass first, as Pillow does for a whole image. For a box it may swap the two
        # passes, which changes the result because it clips between them.
        image, bicubic = Image.fromarray(self.pixels.cpu().numpy()), Image.Resampling.BICUBIC
        image = image.resize((right - left, image.height), bicubic, (x0, 0, x1, image.height))
        image = image.resize((image.width, bottom - top), bicubic, (0, y0, image.width, y1))
        return _crop_with_reflection(torch.from_numpy(np.array(image)), 0, 0, side)

    def crop_square(self, left: int, top: int, side: int) -> Tensor:
        """(side, side, 3) at this offset in the image, padded by reflection beyond the edge."""
        return _crop_with_reflection(self.pixels, left - self.left, top - self.top, side)


def iterate_strips(width: int, height: int, max_crop: int) -> Iterator[samples.Box]:
    """Horizontal strips that cover the part of an image that a `DecodedImage` retains."""
    left, top, right, bottom = _compute_retained_box(width, height, max_crop)
    row_count = max(_STRIP_PIXELS // (right - left), 1)
    return ((left, y, right, min(y + row_count, bottom)) for y in range(top, bottom, row_count))


def _compute_retained_box(width: int, height: int, max_crop: int) -> tuple[int, int, int, int]:
    left, top = (
        max(compute_center_offset(length, max_crop) - _CROP_MARGIN, 0) for length in (width, height)
    )
    return (
        left,
        top,
        min(left + max_crop + 3 * _CROP_MARGIN, width),
        min(top + max_crop + 3 * _CROP_MARGIN, height),
    )


def _crop_with_reflection(pixels: Tensor, left: int, top: int, side: int) -> Tensor:
    if pixels.shape[:2] == (side, side) and left == top == 0:
        return pixels
    for axis, start in enumerate((top, left)):
        last_index = pixels.shape[axis] - 1
        if start + side - 1 <= last_index:
            pixels = pixels.narrow(axis, start, side)
        else:
            period = max(2 * last_index, 1)
            indices = torch.arange(start, start + side, device=pixels.device) % period
            pixels = pixels.index_select(axis, last_index - (last_index - indices).abs())
    return pixels
