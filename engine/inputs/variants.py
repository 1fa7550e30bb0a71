"""Identifies valid variants of supported formats that the codecs report as damaged.

It runs only after a codec has failed.
"""

import struct
from contextlib import suppress
from typing import IO

from PIL import Image, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from hfi.inputs import heif, isobmff

_JPEG_HUFFMAN_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3)
_JPEG_VARIANTS = {  # by start-of-frame marker (ITU-T T.81, table B.1; T.87)
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE), "hierarchical JPEG"),
    **dict.fromkeys((0xC9, 0xCA, 0xCB), "JPEG with arithmetic coding"),
    0xF7: "JPEG-LS",
}
_TIFF_CODECS = {  # by Compression tag
    **dict.fromkeys((9, 10, 34661), "JBIG"),
    **dict.fromkeys((33003, 33004, 33005, 34712), "JPEG 2000"),
    **dict.fromkeys((22610, 34934), "JPEG XR"),
    **dict.fromkeys((50002, 52546), "JPEG XL"),
    **dict.fromkeys((34676, 34677), "SGILog"),
    **dict.fromkeys((34927, 50001), "WebP"),
    32766: "NeXT",
    32909: "PixarLog",
    34887: "LERC",
    34892: "lossy DNG",
    34933: "PNG",
}
_HEIF_CODECS = {  # by item type
    b"av01": "AV1",
    b"avc1": "AVC",
    b"j2k1": "JPEG 2000",
    b"jpeg": "JPEG",
    b"unci": "uncompressed",
    b"vvc1": "VVC",
}
_JPEG2000_START = b"\xff\x4f\xff\x51"  # the SOC and SIZ markers
_SEARCH_BYTES = 1 << 24


def identify_variant(file: IO[bytes], image: Image.Image | None) -> str | None:
    """`image` is at the frame that failed, or None if `file` could not be opened."""
    with suppress(Exception):  # a header that cannot be parsed is damaged
        file.seek(0)
        header = file.read(64)
        if header.startswith(b"\xff\xd8"):
            return _identify_jpeg_variant(file)
        if header.startswith((b"II", b"MM")):
            return _identify_tiff_variant(file, header, image)
        if header.startswith(b"CgBI", 12):
            return "Apple's CgBI variant of PNG"
        if header.startswith(_JPEG2000_START) or header.startswith(b"jP  ", 4):
            return _identify_jpeg2000_variant(file)
        if heif.has_heif_signature(header):
            return _identify_heif_variant(file)
    return None


def _identify_jpeg_variant(file: IO[bytes]) -> str | None:
    file.seek(2)
    while True:
        prefix, marker, length = struct.unpack(">BBH", file.read(4))
        if prefix != 0xFF or length < 2:
            return None
        segment = file.read(length - 2)
        if marker in _JPEG_VARIANTS:
            return _JPEG_VARIANTS[marker]
        if marker in _JPEG_HUFFMAN_MARKERS:
            has_dnl = segment[1:3] == bytes(2) and b"\xff\xdc\0\4" in file.read(_SEARCH_BYTES)
            return "JPEG with its height in a DNL marker" if has_dnl else None


def _identify_tiff_variant(file: IO[bytes], header: bytes, image: Image.Image | None) -> str | None:
    if (tags := getattr(image, "tag_v2", None)) is None:
        is_bigtiff = 43 in header[2:4]
        tags = TiffImagePlugin.ImageFileDirectory_v2(header[: 16 if is_bigtiff else 8])
        file.seek(tags.next or 0)
        tags.load(file)
    if codec := _TIFF_CODECS.get(tags.get(Tag.Compression, 1)):
        return f"TIFF with {codec} compression"
    channel_count = tags.get(Tag.SamplesPerPixel, 1)
    return f"TIFF with {channel_count} channels" if channel_count > 4 else None


def _identify_jpeg2000_variant(file: IO[bytes]) -> str | None:
    file.seek(0)
    data = file.read(_SEARCH_BYTES)
    (channel_count,) = struct.unpack_from(">H", data, data.index(_JPEG2000_START) + 40)
    return f"JPEG 2000 with {channel_count} channels" if channel_count > 4 else None


def _identify_heif_variant(file: IO[bytes]) -> str | None:
    item_types = isobmff.read_item_types(file)
    if b"hvc1" in item_types:
        return None
    if codecs := [name for item_type, name in _HEIF_CODECS.items() if item_type in item_types]:
        return f"HEIF with {codecs[0]} images"
    return "a HEIF sequence without a still image" if isobmff.has_tracks(file) else None
