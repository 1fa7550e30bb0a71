"""One memory budget for all image codecs in the process, independent of the core count."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from PIL import Image

from hfi.common.errors import ImageTooLargeError

BUDGET_BYTES = 1_600_000_000  # with the default job's memory, the total is under 4 GB
# Each codec's peak memory per pixel. Even a tiny file can require all of it.
_BYTES_PER_PIXEL = {
    "HEIF": 8,
    "progressive JPEG": 10,
    "TIFF": 12,
    "WEBP": 16,
    "animation": 16,  # the canvas, the previous canvas and the new frame
    "AVIF": 20,
    "JPEG2000": 24,
}
_DEFAULT_BYTES_PER_PIXEL = 5
_BYTES_PER_RETAINED_PIXEL = 12  # its RGB copy, its grayscale copy and its texture map
_TRIM_THRESHOLD_BYTES = 200_000_000

_libc = ctypes.CDLL(None)
_budget_condition = threading.Condition()
_available_bytes = BUDGET_BYTES


@contextmanager
def reserve_decode_memory(image: Image.Image, max_crop: int, max_pixels: int) -> Iterator[None]:
    """Block until the budget allows decoding `image`. Raise if it exceeds a pixel limit."""
    width, height = image.size
    kind = "progressive JPEG" if image.info.get("progressive") else image.format or ""
    if kind in ("GIF", "PNG") and image.tell():
        kind = "animation"
    bytes_per_pixel = _BYTES_PER_PIXEL.get(kind, _DEFAULT_BYTES_PER_PIXEL)
    pixel_limit = min(max_pixels, BUDGET_BYTES // bytes_per_pixel)
    if width * height > pixel_limit:
        suffix = f" for {kind}" if pixel_limit < max_pixels else ""
        limit = f"{pixel_limit / 1e6:.3g} megapixels{suffix}"
        raise ImageTooLargeError(f"too large: {width}x{height} exceeds the limit of {limit}")
    retained_pixels = min(width, max_crop) * min(height, max_crop)
    required_bytes = min(
        width * height * bytes_per_pixel + retained_pixels * _BYTES_PER_RETAINED_PIXEL, BUDGET_BYTES
    )
    with reserve_bytes(required_bytes):
        # Under a memory limit this raises MemoryError, which a codec would report as damage.
        np.empty(required_bytes, np.uint8)
        try:
            yield
        finally:
            if required_bytes > _TRIM_THRESHOLD_BYTES and hasattr(_libc, "malloc_trim"):
                _libc.malloc_trim(0)  # glibc would keep the freed pixels, once for each thread


@contextmanager
def reserve_bytes(byte_count: int) -> Iterator[None]:
    """Block until `byte_count` bytes of the budget are available, and hold them until exit."""
    global _available_bytes
    with _budget_condition:
        _budget_condition.wait_for(lambda: _available_bytes >= byte_count)
        _available_bytes -= byte_count
    try:
        yield
    finally:
        with _budget_condition:
            _available_bytes += byte_count
            _budget_condition.notify_all()


def pause_decoding() -> AbstractContextManager[None]:
    """Wait for the running image decodes to finish, and start none until the block ends."""
    return reserve_bytes(BUDGET_BYTES)
