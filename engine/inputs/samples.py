"""A decoded PIL image's samples as an array, on the scale that its mode and tags give them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base as Tag

from hfi.common.errors import ImageError
from hfi.kernels.cpu.pixels import pack_rgb

Box = tuple[int, int, int, int]
_WHITE_IS_ZERO = 0
_STAGING_PIXELS = 1 << 17  # small enough to stay in the L2 cache


def create_box_reader(
    image: Image.Image, original: Image.Image
) -> Callable[[Box], NDArray[np.generic]]:
    """Reads a box of `image` as (H, W, channels) of uint8, uint16 or float32.

    `original` is the same image as it was opened, which still has its format and tags.
    """
    tags = getattr(original, "tag_v2", {})
    # Pillow inverts such files only up to 8 bits.
    is_inverted = tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO

    def read_float_box(box: Box) -> NDArray[np.generic]:
        gray = np.array(image.crop(box))[..., None]
        return 1 - gray if is_inverted else gray

    def read_integer_box(box: Box) -> NDArray[np.generic]:
        # Pillow's own conversion would clip these to white.
        stored = np.array(image.crop(box)).astype(np.int64)
        gray = (white_level - stored if is_inverted else stored) * 65535 // white_level
        gray[stored == image.info.get("transparency", -1)] = 65535
        return gray.astype(np.uint16)[..., None]

    def read_uint8_box(box: Box) -> NDArray[np.generic]:
        if image.mode == "RGB" and not image.has_transparency_data:
            return _read_rgb_box(image, box)
        region = image.crop(box)
        if region.mode == "La":
            region = region.convert("LA")
        mode = "RGBA" if region.has_transparency_data else "RGB"
        return np.asarray(region if region.mode == mode else region.convert(mode))

    if image.mode == "F":
        return read_float_box
    if not image.mode.startswith("I"):
        return read_uint8_box
    white_level = 4095 if tags.get(Tag.BitsPerSample) == (12,) else 65535
    if image.mode == "I" and original.format not in ("PNG", "PPM"):  # the scale is unknown
        min_value, max_value = np.array(image.getextrema()).tolist()
        if min_value < 0 or max_value > 65535:
            raise ImageError(
                "32-bit or signed samples must be in [0, 65535]; "
                f"got min={min_value}, max={max_value}"
            )
        if max_value <= 255:
            white_level = 255
    return read_integer_box


def _read_rgb_box(image: Image.Image, box: Box) -> NDArray[np.uint8]:
    """Equals `np.array(image.crop(box))`, which holds the GIL while it packs the pixels."""
    left, top, right, bottom = box
    width = right - left
    row_count = min(max(_STAGING_PIXELS // width, 1), bottom - top)
    staging = np.empty(4 * width * row_count, np.uint8)  # Pillow's own layout of RGB
    view = Image.frombuffer("RGBX", (width, row_count), staging, "raw", "RGBX", 0, 1)
    pixels = np.empty((bottom - top, width, 3), np.uint8)
    for y in range(top, bottom, row_count):
        # `Image.paste` would write to a copy of the buffer.
        view.im.paste(image.im, (-left, -y, image.width - left, image.height - y))
        pack_rgb(staging, pixels[y - top : y - top + row_count].ravel())
    return pixels
