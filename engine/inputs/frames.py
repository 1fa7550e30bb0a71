"""Lists the frames or pages of an image, and selects those that the verdict tests."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

from hfi.common.errors import ImageError
from hfi.inputs import decoding

MAX_TESTED_FRAMES = 16
MAX_SCANNED_FRAMES = 10_000
MAX_SCANNED_PIXELS = 400_000_000
PAGED_FORMATS = ("TIFF", "HEIF", "MPO")  # their frames are decoded independently
_MIN_DURATION_MS, _DEFAULT_DURATION_MS = 10, 100  # browsers replace the first with the second
_TIFF_PREVIEW_OR_MASK = 0b101  # bits of NewSubfileType


def list_frame_positions(image: Image.Image) -> list[int]:
    """The `seek` argument of each frame, starting with the current one.

    Previews, masks and gain maps are not frames. A frame with a damaged header is listed, so that
    decoding it fails later.
    """
    first = image.tell()
    if image.format == "TIFF":
        return [first, *_list_later_tiff_pages(image)]
    if image.format == "MPO":
        return [first, *_list_later_mpo_views(image)]
    try:
        with decoding.translate_codec_errors():
            frame_count = getattr(image, "n_frames", 1)
    except ImageError:  # Pillow counts a GIF's frames by seeking, and stops at the damaged one
        frame_count = image.tell() + 2
    # An APNG header can state billions of frames.
    positions = range(min(frame_count, 100 * MAX_SCANNED_FRAMES))
    return [first, *(position for position in positions if position != first)]


def _list_later_tiff_pages(image: Any) -> list[int]:
    positions = []
    for position in range(image.tell() + 1, 10 * MAX_SCANNED_FRAMES):
        try:
            with decoding.suppress_pillow_warnings():
                seek_frame(image, position)
        except EOFError:
            break
        except Exception as error:  # raised again when the page is decoded
            positions.append(position)
            if isinstance(error, KeyError | SyntaxError):  # unsupported, but the chain is intact
                continue
            break
        subfile_type = image.tag_v2.get(Tag.NewSubfileType)
        if not (isinstance(subfile_type, int) and subfile_type & _TIFF_PREVIEW_OR_MASK):
            positions.append(position)
    return positions


def _list_later_mpo_views(image: Any) -> list[int]:
    positions = []
    for position, entry in enumerate(image.mpinfo[0xB002]):
        if position and "Thumbnail" not in entry["Attribute"]["MPType"]:
            with suppress(Exception):  # editors drop these images and keep their index
                seek_frame(image, position)
                if image.mode != "L":  # a gain map or a depth map
                    positions.append(position)
    return positions


def seek_frame(image: Image.Image, position: int) -> None:
    if position != image.tell():
        image.info.pop("original_orientation", None)  # `load_stored_pixels` sets it per frame
        image.seek(position)


def get_scan_indices(image_format: str | None, frame_count: int, frame_pixels: int) -> range:
    """The indices that are decoded to find the distinct frames.

    Pages are sampled evenly to stay within the limits. An animation can only be decoded in order.
    """
    limit = min(MAX_SCANNED_FRAMES, max(MAX_SCANNED_PIXELS // frame_pixels, 2))
    step = -(-frame_count // limit) if image_format in PAGED_FORMATS else 1
    return range(0, frame_count, step)[:limit]


def get_duration_ms(image: Image.Image) -> float:
    duration = image.info.get("duration") or 0
    return float(duration if duration > _MIN_DURATION_MS else _DEFAULT_DURATION_MS)


def select_frames(durations: Mapping[int, float], max_count: int) -> list[int]:
    """Up to `max_count` keys of `durations`, spread evenly over the total duration.

    The first and the last are always selected: a paused or finished animation shows them.
    """
    indices = sorted(durations)
    if len(indices) <= max_count:
        return indices
    selected, candidates = [indices[0], indices[-1]], indices[1:-1]
    while sample_count := max_count - len(selected):
        end_times = np.cumsum([durations[index] for index in candidates])
        interval = end_times[-1] / sample_count
        longest = max(candidates, key=durations.__getitem__)
        if durations[longest] < interval:
            sample_times = (np.arange(sample_count) + 0.5) * interval
            selected += [candidates[i] for i in np.searchsorted(end_times, sample_times)]
            break
        # It could receive several samples, so it takes one and the others are spread again.
        selected.append(longest)
        candidates.remove(longest)
    return sorted(set(selected))
