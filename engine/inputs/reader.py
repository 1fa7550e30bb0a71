"""Decodes the frames of one input, in any form, within the codecs' memory budget."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile

from hfi.common.errors import ImageError, is_out_of_memory
from hfi.config import MAX_PIXELS
from hfi.inputs import arrays, decoding, formats, frames, memory_budget, metadata, samples
from hfi.inputs.decoded_image import DecodedImage, iterate_strips
from hfi.inputs.items import resolve_item

FrameCallback = Callable[[int, DecodedImage], None]


@dataclass(frozen=True)
class FrameScan:
    frame_count: int = 1
    # The index of each distinct frame -> the number of frames with its pixels, itself included.
    copy_counts: Counter[int] = field(default_factory=Counter)
    error: str | None = None  # of the first frame that could not be decoded

    def count_skipped_frames(self, tested_indices: Iterable[int]) -> int:
        if self.frame_count == 1:
            return 0
        return self.frame_count - sum(self.copy_counts[index] for index in tested_indices)


class ArrayReader:
    frame_count = 1

    def __init__(self, item: Any, max_crop: int) -> None:
        self._array, self._max_crop = arrays.get_channels_last_view(item), max_crop

    @contextmanager
    def decode_frame(self, index: int) -> Iterator[DecodedImage]:
        def copy_box(box: samples.Box) -> Any:
            """A copy, since the caller may reuse its array."""
            view = self._array[box[1] : box[3], box[0] : box[2]]
            return view.copy() if isinstance(view, np.ndarray) else view.clone()

        height, width = self._array.shape[:2]
        yield DecodedImage.from_strips(copy_box, width, height, self._max_crop)

    def scan_later_frames(self, on_frame: FrameCallback) -> FrameScan:
        return FrameScan()


class ImageReader:
    """`file` is None for the caller's PIL image, of which only the current frame is read."""

    def __init__(
        self, image: Image.Image, file: IO[bytes] | None, max_crop: int, max_pixels: int
    ) -> None:
        self._image, self._file = image, file
        self._max_crop, self._max_pixels = max_crop, max_pixels
        with decoding.translate_codec_errors(file, image):
            decoding.seek_full_size(image)
        self._positions = [image.tell()]
        self._is_listed = file is None
        self._first_pixel_count = 1

    @property
    def frame_count(self) -> int:
        """Valid after `decode_frame`."""
        return len(self._positions)

    @contextmanager
    def decode_frame(self, index: int) -> Iterator[DecodedImage]:
        """The memory budget is held until the block ends."""
        image = self._image
        if index:
            self._list_frames()
        with self._reserve_frame(index):
            frame = self._convert_frame()
            if index == 0:
                frame = replace(frame, declaration=metadata.read_declaration(image, self._file))
                self._first_pixel_count = frame.width * frame.height
                self._list_frames()
            if self._file is not None and self.frame_count == 1:
                image.close()  # frees the decoded pixels
                vars(image).pop("_decoder", None)  # WebP's and AVIF's own copies
            yield frame

    def scan_later_frames(self, on_frame: FrameCallback) -> FrameScan:
        """Calls `on_frame` with each selected frame after the first. Follows `decode_frame(0)`."""
        if self.frame_count == 1:
            return FrameScan()
        errors: list[str] = []
        copy_counts, durations = self._find_distinct_frames(errors)
        for index in frames.select_frames(durations, frames.MAX_TESTED_FRAMES):
            if index:
                with _record_frame_error(index, errors), self.decode_frame(index) as frame:
                    on_frame(index, frame)
        return FrameScan(self.frame_count, copy_counts, errors[0] if errors else None)

    def _find_distinct_frames(self, errors: list[str]) -> tuple[Counter[int], dict[int, float]]:
        """The number of copies and the total duration of each, by its first index."""
        image, first_indices = self._image, dict[bytes, int]()
        copy_counts, durations = Counter[int](), defaultdict[int, float](float)
        remaining_pixels = frames.MAX_SCANNED_PIXELS
        for index in frames.get_scan_indices(
            image.format, self.frame_count, self._first_pixel_count
        ):
            with _record_frame_error(index, errors), self._reserve_frame(index):
                remaining_pixels -= image.width * image.height
                first_index = first_indices.setdefault(self._hash_frame(), index)
                copy_counts[first_index] += 1
                durations[first_index] += frames.get_duration_ms(image)
            # A frame of an animation depends on those before it.
            if remaining_pixels <= 0 or (errors and image.format not in frames.PAGED_FORMATS):
                break
        return copy_counts, durations

    def _list_frames(self) -> None:
        if not self._is_listed:
            self._positions, self._is_listed = frames.list_frame_positions(self._image), True

    @contextmanager
    def _reserve_frame(self, index: int) -> Iterator[None]:
        """Seeks to the frame, and reserves the memory to decode it."""
        with decoding.translate_codec_errors(self._file, self._image):
            frames.seek_frame(self._image, self._positions[index])
        with memory_budget.reserve_decode_memory(self._image, self._max_crop, self._max_pixels):
            yield

    def _load_frame(self) -> tuple[Image.Image, Callable[[samples.Box], Any]]:
        stored = decoding.load_stored_pixels(self._image)
        if not stored.width or not stored.height:
            raise ImageError(f"the image has no pixels: got size {stored.width}x{stored.height}")
        return stored, samples.create_box_reader(stored, self._image)

    def _convert_frame(self) -> DecodedImage:
        def read_checked_box(box: samples.Box) -> Any:
            arrays.check_values(strip := read_box(box))
            return strip

        with decoding.translate_codec_errors(self._file, self._image):
            stored, read_box = self._load_frame()
            frame = DecodedImage.from_strips(read_checked_box, *stored.size, self._max_crop)
        return replace(frame, orientation=metadata.read_orientation(self._image))

    def _hash_frame(self) -> bytes:
        with decoding.translate_codec_errors(self._file, self._image):
            stored, read_box = self._load_frame()
            orientation = metadata.read_orientation(self._image)
            digest = hashlib.sha256(repr((stored.size, orientation)).encode())
            for box in iterate_strips(*stored.size, self._max_crop):
                digest.update(read_box(box).tobytes())
        return digest.digest()


@contextmanager
def _record_frame_error(index: int, errors: list[str]) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        errors.append(f"frame {index + 1} cannot be tested: {error.cause}")


def _get_multi_frame_source(item: Any) -> Any:
    """The file of a multi-frame PIL image that was opened, but neither loaded nor seeked.

    Seeking the caller's own object would discard the edits that were made to it in place.
    """
    if not isinstance(item, ImageFile.ImageFile) or item.fp is None or item.format is None:
        return None
    is_supported = item.format in (*formats.PILLOW_FORMATS, "MPO", "HEIF")
    with decoding.translate_codec_errors():
        is_at_start = item.info.get("primary", item.tell() == 0)  # pillow-heif starts there
        if is_supported and is_at_start and getattr(item, "is_animated", False):
            return item.filename if isinstance(item.filename, str) and item.filename else item.fp
    return None


@contextmanager
def open_frame_reader(
    item: Any, max_crop: int, max_pixels: int
) -> Iterator[ArrayReader | ImageReader]:
    """Its frames retain enough for any central crop of up to `max_crop` px."""
    item = resolve_item(_get_multi_frame_source(item) or item)
    if isinstance(item, ImageError):
        raise item
    try:
        with ExitStack() as stack:
            if isinstance(item, str | os.PathLike | bytes):
                image, file = stack.enter_context(decoding.open_image(item))
                yield ImageReader(image, file, max_crop, max_pixels)
            elif isinstance(item, Image.Image):
                yield ImageReader(item, None, max_crop, max_pixels)
            elif arrays.is_array(item):
                yield ArrayReader(item, max_crop)
            else:
                kinds = "a path, encoded bytes, an open file, a PIL image, an array or a tensor"
                raise ImageError(f"{type(item).__name__} is not an image; expected {kinds}")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise ImageError(decoding.OUT_OF_MEMORY_MESSAGE) from None


def read_image(
    item: Any, max_crop: int, max_pixels: int = MAX_PIXELS, frame_index: int = 0
) -> DecodedImage:
    """Enough of one frame of `item` for any central crop of up to `max_crop` px."""
    with (
        open_frame_reader(item, max_crop, max_pixels) as reader,
        reader.decode_frame(frame_index) as image,
    ):
        return image
