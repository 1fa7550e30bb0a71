"""Corruptions that are applied to the images of both classes before scoring."""

import zlib
from dataclasses import dataclass
from io import BytesIO
from random import Random
from typing import Any, ClassVar

from PIL import Image, ImageDraw, ImageOps
from PIL.ExifTags import Base as Tag

from hfi.config import MAX_PIXELS
from hfi.inputs.decoded_image import GRID_SIZE
from hfi.inputs.reader import read_image

_BICUBIC = Image.Resampling.BICUBIC
_MAX_LEVELS = {
    "jpeg": 100,
    "crop": 1,
    "resize": 4,
    "publish": 4,
    "border": 2000,
    "offset-jpeg": 100,
}
_RANDOM_SCALE_RANGE = 0.7, 0.9
_SIDE_STEP, _MIN_SIDE_FRACTION = 64, 5 / 8  # of an aligned crop
_MAX_TRIMMED_PIXELS = 40  # at the right and at the bottom of an offset crop


@dataclass(frozen=True)
class Condition:
    kind: str = "clean"
    level: float = 0
    UNITS: ClassVar[dict[str, str]] = {
        "jpeg": "JPEG quality",
        "crop": "fraction of each side kept, then upscaled",
        "resize": "scale factor",
        "publish": "scale factor, then JPEG 85",
        "border": "border in pixels",
        "screenshot": "unscaled, in a screenshot",
        "turned": "stored rotated, with an orientation tag",
        "aligned-crop": "cropped on the grid to multiples of 64, downscaled, then WebP 85",
        "offset-crop": "cropped off the grid",
        "offset-jpeg": "JPEG quality, after cropping off the grid",
        "offset-resize": "cropped off the grid, then downscaled",
    }

    def __post_init__(self) -> None:
        if self.kind in _MAX_LEVELS and not 0 < self.level <= _MAX_LEVELS[self.kind]:
            raise ValueError(
                f"--{self.kind} must be in (0, {_MAX_LEVELS[self.kind]}]; got {self.level:g}"
            )

    def __str__(self) -> str:
        return f"{self.kind} {self.level:g}" if self.level else self.kind

    def transform_image(self, file: str) -> str | bytes | Image.Image:
        if self.kind == "clean":
            return file
        image = Image.fromarray(read_image(file, MAX_PIXELS).pixels.numpy())
        width, height = (max(round(side * self.level), 1) for side in image.size)
        rng = Random(zlib.crc32(image.tobytes()))  # independent of the file's name and position
        match self.kind:
            case "jpeg":
                return _encode_image(image, "JPEG", quality=int(self.level))
            case "resize":
                return image.resize((width, height), _BICUBIC)
            case "publish":
                return _encode_image(image.resize((width, height), _BICUBIC), "JPEG", quality=85)
            case "border":
                return ImageOps.expand(image, int(self.level), "white")
            case "screenshot":
                return _draw_screenshot(image)
            case "turned":
                exif = Image.Exif()
                exif[Tag.Orientation] = 6
                rotated = image.transpose(Image.Transpose.ROTATE_90)
                return _encode_image(rotated, "PNG", exif=exif, compress_level=1)
            case "aligned-crop":
                downscaled = _downscale_randomly(_crop_on_grid(image, rng), rng)
                return _encode_image(downscaled, "WEBP", quality=85)
            case "offset-crop":
                return _crop_off_grid(image, rng)
            case "offset-jpeg":
                return _encode_image(_crop_off_grid(image, rng), "JPEG", quality=int(self.level))
            case "offset-resize":
                return _downscale_randomly(_crop_off_grid(image, rng), rng)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.crop((left, top, left + width, top + height)).resize(image.size, _BICUBIC)


def _crop_on_grid(image: Image.Image, rng: Random) -> Image.Image:
    """Crop each side to a random multiple of 64. A side that is under 64 px is kept."""

    def choose_interval(side: int) -> tuple[int, int]:
        lengths = range(_SIDE_STEP, side + 1, _SIDE_STEP)
        length = rng.choice([n for n in lengths if n >= _MIN_SIDE_FRACTION * side] or [side])
        start = rng.randrange(0, side - length + 1, GRID_SIZE)
        return start, start + length

    (left, right), (top, bottom) = map(choose_interval, image.size)
    return image.crop((left, top, right, bottom))


def _crop_off_grid(image: Image.Image, rng: Random) -> Image.Image:
    left, top = divmod(rng.randrange(1, GRID_SIZE**2), GRID_SIZE)
    right, bottom = (side - rng.randrange(_MAX_TRIMMED_PIXELS) for side in image.size)
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def _downscale_randomly(image: Image.Image, rng: Random) -> Image.Image:
    scale = rng.uniform(*_RANDOM_SCALE_RANGE)
    return image.resize((round(image.width * scale), round(image.height * scale)), _BICUBIC)


def _encode_image(image: Image.Image, image_format: str, **options: Any) -> bytes:
    image.save(file := BytesIO(), image_format, **options)
    return file.getvalue()


def _draw_screenshot(image: Image.Image) -> Image.Image:
    """Paste `image` into a page with a toolbar above it and a column of text beside it."""
    page = Image.new("RGB", (image.width + 500, image.height + 220), "#f3f3f5")
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, page.width, 60), "#202124")
    draw.text((24, 18), "A post with a picture", "white", font_size=20)
    for y in range(140, page.height - 100, 28):
        draw.text((image.width + 190, y), "Someone's comment on it", "black", font_size=16)
    page.paste(image, (147, 133))
    return page
