"""Reads the item properties of a HEIF container (ISO/IEC 14496-12 and 23008-12)."""

import io
import struct
from collections.abc import Iterator
from typing import IO

from hfi.common.errors import ImageTooLargeError

_MAX_META_BYTES = 1 << 28
_IMAGE_ITEM_TYPES = (b"hvc1", b"grid", b"iden", b"iovl", b"av01", b"jpeg", b"j2k1", b"unci")
# (mirrored left to right first, then quarter turns counterclockwise) -> EXIF orientation
_ORIENTATIONS = {(False, 0): 1, (False, 1): 8, (False, 2): 3, (False, 3): 6}
_ORIENTATIONS |= {(True, 0): 2, (True, 1): 5, (True, 2): 4, (True, 3): 7}


def read_orientations(file: IO[bytes]) -> list[int]:
    """The EXIF orientation that libheif applies to each top-level image.

    The primary image is first, and the others follow in order of item ID. The Python binding of
    libheif does not expose these transformations.
    """
    meta = _read_meta_boxes(file)
    iprp = list(_split_boxes(meta.get(b"iprp", b"")))
    properties = list(_split_boxes(dict(iprp).get(b"ipco", b"")))
    property_indices: dict[int, list[int]] = {}
    for box_type, body in iprp:
        if box_type == b"ipma":  # there is one for each combination of version and flags
            property_indices.update(_parse_associations(body))
    primary_id = int.from_bytes(meta.get(b"pitm", b"")[4:])
    return [
        _compose_transformations([properties[i] for i in property_indices.get(item_id, [])])
        for item_id in [primary_id, *sorted(_find_top_level_ids(meta) - {primary_id})]
    ]


def read_item_types(file: IO[bytes]) -> set[bytes]:
    return {item_type for _, item_type, _ in _parse_item_infos(_read_meta_boxes(file))}


def has_tracks(file: IO[bytes]) -> bool:
    return any(box_type == b"moov" for box_type, _ in _iterate_box_headers(file))


def _read_meta_boxes(file: IO[bytes]) -> dict[bytes, bytes]:
    """The children of the `meta` box, which may follow an `mdat` of any size."""
    try:
        for box_type, size in _iterate_box_headers(file):
            if box_type == b"meta":
                if size > _MAX_META_BYTES:
                    raise ImageTooLargeError(
                        f"too large: its meta box exceeds {_MAX_META_BYTES} bytes"
                    )
                return dict(_split_boxes(file.read(size)[4:]))
        return {}
    finally:
        file.seek(0)


def _iterate_box_headers(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yields each box's type and body size, with `file` positioned at the body."""
    offset, file_size = 0, file.seek(0, io.SEEK_END)
    while offset + 8 <= file_size:
        file.seek(offset)
        size, box_type = struct.unpack(">I4s", file.read(8))
        if size == 1:
            size = int.from_bytes(file.read(8))
        elif size == 0:  # the box extends to the end of the file
            size = file_size - offset
        offset += size
        if offset < file.tell():
            return
        yield box_type, min(offset, file_size) - file.tell()


def _split_boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    file = io.BytesIO(data)
    return ((box_type, file.read(size)) for box_type, size in _iterate_box_headers(file))


def _parse_item_infos(meta: dict[bytes, bytes]) -> Iterator[tuple[int, bytes, bool]]:
    """Yields each item's ID, its type and whether it is hidden."""
    iinf = meta.get(b"iinf", bytes(4))
    for _, entry in _split_boxes(iinf[8 if iinf[0] else 6 :]):
        id_end = 8 if entry[0] > 2 else 6
        yield int.from_bytes(entry[4:id_end]), entry[id_end + 2 : id_end + 6], bool(entry[3] & 1)


def _find_top_level_ids(meta: dict[bytes, bytes]) -> set[int]:
    """The image items that are not hidden, thumbnails or auxiliary images."""
    iref = meta.get(b"iref", bytes(4))
    item_ids = {
        item_id
        for item_id, item_type, is_hidden in _parse_item_infos(meta)
        if item_type in _IMAGE_ITEM_TYPES and not is_hidden
    }
    return item_ids - {
        int.from_bytes(reference[: 4 if iref[0] else 2])
        for reference_type, reference in _split_boxes(iref[4:])
        if reference_type in (b"thmb", b"auxl")
    }


def _parse_associations(ipma: bytes) -> Iterator[tuple[int, list[int]]]:
    """Yields each item ID with its zero-based property indices, in order of application."""
    id_size, index_size, offset = 4 if ipma[0] else 2, 2 if ipma[3] & 1 else 1, 8
    index_mask = (1 << 8 * index_size - 1) - 1  # the top bit is the `essential` flag
    while offset + id_size < len(ipma):
        start = offset + id_size + 1
        end = start + ipma[start - 1] * index_size
        indices = [
            int.from_bytes(ipma[i : i + index_size]) & index_mask
            for i in range(start, end, index_size)
        ]
        yield int.from_bytes(ipma[offset : start - 1]), [index - 1 for index in indices if index]
        offset = end


def _compose_transformations(properties: list[tuple[bytes, bytes]]) -> int:
    is_mirrored, quarter_turns = False, 0
    for box_type, body in properties:
        if box_type == b"irot":
            quarter_turns += body[0] & 3
        elif box_type == b"imir":  # mode 0 swaps top and bottom: a mirror and a half turn
            is_mirrored, quarter_turns = not is_mirrored, -quarter_turns + (0 if body[0] & 1 else 2)
    return _ORIENTATIONS[is_mirrored, quarter_turns % 4]
