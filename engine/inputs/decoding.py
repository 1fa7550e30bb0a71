"""Image files -> decoded PIL images, in the orientation in which the pixels are stored."""

import io
import os
import stat
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from PIL import Image, ImageSequence
from PIL.ExifTags import Base as Tag

from hfi.common.errors import ImageError, ImageTooLargeError, is_out_of_memory
from hfi.common.orientation import EXIF_TRANSPOSES
from hfi.config import MAX_PIXELS
from hfi.inputs import formats, heif
from hfi.inputs.isobmff import read_orientations
from hfi.inputs.png import open_png
from hfi.inputs.variants import identify_variant

OUT_OF_MEMORY_MESSAGE = "out of memory while decoding the image"
HEADER_BYTES = 64  # enough to identify the format
_INVERSE_TRANSPOSES = EXIF_TRANSPOSES | {6: EXIF_TRANSPOSES[8], 8: EXIF_TRANSPOSES[6]}
_PILLOW_WARNING_PIXELS = 89_000_000
_UNSUPPORTED_PATTERNS = (
    *("unknown pixel mode", "unsupported", "not supported"),
    *("cannot handle", "no codec", "not implemented"),
)
_MAX_AV1_FRAME_PIXELS = 35_651_584  # at the highest level of the standard
_JPEG_FILL = 128  # what libjpeg writes where a file has no data
_warning_filters_lock = threading.RLock()


@contextmanager
def suppress_pillow_warnings() -> Iterator[None]:
    """Pillow warns of large images and bad EXIF. Filters are global, so a lock guards them."""
    with _warning_filters_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield


@contextmanager
def translate_codec_errors(
    file: IO[bytes] | None = None, image: Image.Image | None = None
) -> Iterator[None]:
    """Converts exceptions to `ImageError`. With `file`, unsupported variants are identified."""
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageTooLargeError(f"too large: {str(error).partition(',')[0]}") from None
    except Exception as error:  # on damaged data, codecs raise a dozen unrelated types
        detail = str(error).strip()
        if is_out_of_memory(error):
            raise ImageError(OUT_OF_MEMORY_MESSAGE) from None
        if isinstance(error, OSError) and error.strerror:
            raise ImageError(f"cannot read the file: {error.strerror}") from error
        with suppress_pillow_warnings():
            variant = identify_variant(file, image) if file is not None else None
        if variant:
            raise ImageError(formats.describe_unsupported_format(variant)) from error
        if any(pattern in detail.lower() for pattern in _UNSUPPORTED_PATTERNS):
            raise ImageError(formats.describe_unsupported_format(detail)) from error
        raise ImageError(f"damaged or truncated image: {detail}") from error


def find_opener(header: bytes) -> Callable[[IO[bytes]], Image.Image] | None:
    """Select a plugin by signature, never by file name.

    Plugins are called directly: `Image.open` reports a valid file that its plugin cannot read as
    an unidentified image.
    """
    if heif.has_heif_signature(header):
        return heif.HeifImage
    Image.init()
    for name in formats.PILLOW_FORMATS:
        factory, accepts = Image.OPEN[name]
        if accepts is not None and accepts(header):
            return open_png if name == "PNG" else lambda file: factory(file, "")  # noqa: B023
    return None


@contextmanager
def open_image(source: str | os.PathLike[str] | bytes) -> Iterator[tuple[Image.Image, IO[bytes]]]:
    """The image, not yet decoded, and its file."""
    with translate_codec_errors():
        if not isinstance(source, bytes) and not stat.S_ISREG(Path(source).stat().st_mode):
            # Opening or reading one of these could block.
            raise ImageError("expected a regular file; got a directory, pipe or device")
        file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")  # noqa: SIM115
    with file:
        with translate_codec_errors(file):
            image = _open_by_signature(file)
        yield image, file


def _open_by_signature(file: IO[bytes]) -> Image.Image:
    if not (header := file.read(HEADER_BYTES)):
        raise ImageError("the file is empty")
    file.seek(0)
    opener = find_opener(header)
    if (name := formats.identify_unsupported_format(header)) and (
        opener is None or name == formats.RAW_FORMAT_NAME
    ):
        raise ImageError(formats.describe_unsupported_format(name))
    if opener is None:
        raise ImageError(f"not a {formats.SUPPORTED_FORMAT_NAMES} image")
    with suppress_pillow_warnings():
        try:
            image = opener(file)
        except Image.DecompressionBombError:
            # Pillow's limit is global, and below 200 megapixels. It is raised only while this
            # header is read; `max_pixels` is enforced before any pixel is decoded.
            file.seek(0)
            original_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2
            try:
                image = opener(file)
            finally:
                Image.MAX_IMAGE_PIXELS = original_limit
    _install_truncation_guard(image)
    return image


def _install_truncation_guard(image: Any) -> None:
    """Raise on truncation even if Pillow's global LOAD_TRUNCATED_IMAGES would pad with gray."""
    if image.format in ("WEBP", "AVIF", "HEIF"):  # their codecs always fail on missing data
        return
    file = image.fp
    position, file_size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(position)
    plugin_load_read = getattr(type(image), "load_read", None)
    # A reference cycle would retain the decoded pixels until the next garbage collection.
    image_proxy = weakref.proxy(image)
    # libjpeg reads a few bytes past the last pixel's, which a file with no end marker lacks.
    padding = [bytes(8)] if image.format in ("JPEG", "MPO") else []

    def load_read(byte_count: int) -> bytes:
        if file.tell() < file_size:
            if plugin_load_read:
                return bytes(plugin_load_read(image_proxy, byte_count))
            return bytes(file.read(byte_count))
        if padding:
            return padding.pop()
        raise ImageError("truncated image: the file ends before its last pixel")

    vars(image)["load_read"] = load_read


def seek_full_size(image: Image.Image) -> None:
    """A TIFF may start with a preview, as raw files do. A preview is never scored."""
    if image.format != "TIFF" or image.tell():
        return
    for frame in ImageSequence.Iterator(image):
        tags = getattr(frame, "tag_v2", {})
        if Tag.DNGVersion in tags:
            break
        if not tags.get(Tag.NewSubfileType, 0) & 1:
            return
    raise ImageError(
        formats.describe_unsupported_format(
            f"{formats.RAW_FORMAT_NAME}, of which only a preview can be read"
        )
    )


def load_stored_pixels(image: Image.Image) -> Image.Image:
    """Decode the pixels, and undo the orientation that the TIFF and HEIF codecs apply.

    That orientation is stored in the result's `info["original_orientation"]`.
    """
    orientation = image.info.get("original_orientation")
    if image.format == "TIFF":
        orientation = orientation or image.getexif().get(Tag.Orientation)  # decoding removes it
    elif image.format == "HEIF" and (name := getattr(image, "filename", "")):
        with Path(name).open("rb") as file:  # opened by another plugin, which uses the EXIF tag
            orientations = read_orientations(file)
        orientation = orientations[0 if image.info.get("primary", True) else image.tell()]
    with (
        suppress_pillow_warnings()
        if image.width * image.height > _PILLOW_WARNING_PIXELS
        else nullcontext()
    ):
        _load_pixels(image)
    if orientation not in _INVERSE_TRANSPOSES:
        return image
    image.info["original_orientation"] = orientation  # the caller may pass this image again
    return image.transpose(_INVERSE_TRANSPOSES[orientation])


def _load_pixels(image: Any) -> None:
    if image.format == "AVIF" and image.width * image.height > _MAX_AV1_FRAME_PIXELS:
        try:
            image.load()
        except RuntimeError as error:
            cause = "an AVIF frame of over 35 megapixels, which Pillow cannot always decode"
            raise ImageError(formats.describe_unsupported_format(cause)) from error
    is_guarded_jpeg = image.format in ("JPEG", "MPO") and "load_read" in vars(image)
    if not is_guarded_jpeg or not image.tile or image.info.get("progressive"):
        image.load()
        return
    # Some cameras end a JPEG without an EOI marker. It is complete if its last pixels are decoded.
    corner = max(image.width - 8, 0), image.height - 1, image.width, image.height
    image.load_prepare()
    image.im.paste((_JPEG_FILL,) * len(image.getbands()), corner)
    try:
        image.load()
    except (ImageError, OSError):
        image.tile = []
        if set(image.crop(corner).tobytes()) <= {_JPEG_FILL, 255 - _JPEG_FILL}:  # CMYK is inverted
            raise
