"""PNG files. Pillow rejects a valid one whose compressed text or profile is over 1 MB."""

import io
import struct
import zlib
from contextlib import suppress
from typing import IO

from PIL import Image, PngImagePlugin

_SIGNATURE_BYTES = 8
_TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")
_MAX_TEXT_BYTES = 1 << 24  # per file; further text is skipped


def open_png(file: IO[bytes]) -> Image.Image:
    """Open the file without its text and color profile chunks, and put the text in `info`."""
    file_size = file.seek(0, io.SEEK_END)
    removed_ranges, texts, remaining_bytes, offset = [], {}, _MAX_TEXT_BYTES, _SIGNATURE_BYTES
    while offset + 8 <= file_size:
        file.seek(offset)
        length, chunk_type = struct.unpack(">I4s", file.read(8))
        if chunk_type == b"IEND" or not chunk_type.isalpha():
            break
        if chunk_type in _TEXT_CHUNK_TYPES and remaining_bytes > 0:
            with suppress(ValueError, IndexError, zlib.error):  # invalid text is not an image error
                keyword, text = _parse_text_chunk(
                    chunk_type, file.read(min(length, remaining_bytes)), remaining_bytes
                )
                texts[keyword], remaining_bytes = text, remaining_bytes - len(text)
        if chunk_type in (*_TEXT_CHUNK_TYPES, b"iCCP"):
            removed_ranges.append((offset, offset + length + 12))
        offset += length + 12
    if removed_ranges:
        stripped_file, start = io.BytesIO(), 0
        for stop, next_start in [*removed_ranges, (file_size, file_size)]:
            file.seek(start)
            stripped_file.write(file.read(max(stop - start, 0)))
            start = next_start
        file = stripped_file
    file.seek(0)
    image = PngImagePlugin.PngImageFile(file)
    # Pillow reads its own settings, such as "transparency", from `info`: text gets its own key.
    image.info["text"] = texts
    if "Raw profile type exif" in texts:  # as ImageMagick writes it
        image.info["Raw profile type exif"] = texts["Raw profile type exif"]
    return image


def _parse_text_chunk(chunk_type: bytes, body: bytes, max_bytes: int) -> tuple[str, str]:
    keyword, rest = body.split(b"\0", 1)
    is_compressed = chunk_type == b"zTXt" or (chunk_type == b"iTXt" and rest[0] == 1)
    if chunk_type == b"zTXt":
        rest = rest[1:]
    elif chunk_type == b"iTXt":
        rest = rest[2:].split(b"\0", 2)[2]  # past the language and the translated keyword
    if is_compressed:
        rest = zlib.decompressobj().decompress(rest, max_bytes)
    return keyword.decode("latin-1"), rest.decode("utf-8", "replace")
