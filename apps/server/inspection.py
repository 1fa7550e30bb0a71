"""The hash and the thumbnail of an upload, which identify it in the page."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

from fastapi import HTTPException
from PIL import Image

from hfi import Row
from hfi.apps.report.figures import apply_orientation, encode_data_uri
from hfi.common.errors import ImageTooLargeError
from hfi.inputs.reader import open_frame_reader

_THUMBNAIL_SIDE = 256  # pixels
# A thumbnail copies the whole frame, which would exceed the codecs' memory budget above this.
_MAX_THUMBNAIL_SOURCE_PIXELS = 64_000_000

Inspector = Callable[[bytes, Row], dict[str, str]]


def inspect_upload(data: bytes, row: Row, with_hash: bool, with_thumbnail: bool) -> dict[str, str]:
    """Return the requested fields of a result."""
    fields = {"sha256": hashlib.sha256(data).hexdigest()} if with_hash else {}
    if with_thumbnail and not row.error:  # so the image is within the engine's `max_pixels`
        with suppress(ImageTooLargeError):
            fields["thumbnail"] = encode_data_uri(_create_thumbnail(data))
    return fields


def _create_thumbnail(data: bytes) -> Image.Image:
    """The first frame in its display orientation, downscaled within the codecs' memory budget."""
    limit = _MAX_THUMBNAIL_SOURCE_PIXELS
    with (
        open_frame_reader(data, max_crop=limit, max_pixels=limit) as reader,
        reader.decode_frame(0) as frame,
    ):
        thumbnail = Image.fromarray(frame.pixels.numpy())
        thumbnail.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return apply_orientation(thumbnail, frame.orientation)


def verify_upload_hash(data: bytes, expected_sha256: str) -> None:
    if (sha256 := hashlib.sha256(data).hexdigest()) != expected_sha256.lower():
        raise HTTPException(409, f"the upload does not match the sha256 parameter; got {sha256}")
