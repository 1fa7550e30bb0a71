"""Zip files."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from hfi.common.errors import ImageError
from hfi.inputs.containers.member import (
    MAX_MEMBER_BYTES,
    Member,
    describe_error,
    read_image_member,
)
from hfi.inputs.discovery import SkippedFiles

_ENCRYPTED_FLAG, _UTF8_FLAG = 1 << 0, 1 << 11
_METHOD_NAMES = {9: "Deflate64", 93: "Zstandard", 95: "XZ", 96: "JPEG", 98: "PPMd"}
_CHUNK_BYTES = 1 << 20


def read_zip(file: IO[bytes], skipped: SkippedFiles) -> Iterator[Member]:
    prefix = file.read(262)
    has_zip_signature = prefix.startswith(b"PK")
    # `ZipFile` does not expose the end record, and does not check the directory against it.
    end_record = zipfile._EndRecData(file)  # type: ignore[attr-defined]
    if end_record is None:
        cause = "it is truncated" if has_zip_signature else "it is not a zip file"
        raise ValueError(f"{cause}: the zip directory is missing")
    _, _, _, _, expected_count, _, directory_offset, *_ = end_record
    with zipfile.ZipFile(file) as archive:
        # Data before the archive is legal, as in a self-extracting one, unless it is an archive.
        starts_with_archive = has_zip_signature or prefix[257:] == b"ustar"
        if archive.start_dir != directory_offset and starts_with_archive:
            raise ValueError("it is truncated or concatenated: the zip directory is another file's")
        for header in archive.infolist():
            if header.filename.endswith("/") and not header.file_size:
                continue
            name = _decode_name(header)
            if (content := _read_member(archive, header, name)) is None:
                skipped.add_file(name)
            else:
                yield name, content
        # Writers without Zip64 let the 16-bit count overflow or saturate.
        member_count = len(archive.infolist())
        if expected_count not in (member_count, member_count & 0xFFFF, min(member_count, 0xFFFF)):
            raise ValueError(f"the zip directory lists {member_count} of {expected_count} members")


def _decode_name(header: zipfile.ZipInfo) -> str:
    """Info-ZIP and macOS write UTF-8 without its flag. A CP437 name is almost never valid UTF-8."""
    if not header.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):
            return header.filename.encode("cp437").decode()
    return header.filename


def _read_member(
    archive: zipfile.ZipFile, header: zipfile.ZipInfo, name: str
) -> bytes | ImageError | None:
    if header.flag_bits & _ENCRYPTED_FLAG:
        return ImageError("the member is encrypted: extract it with its password first")
    try:
        with archive.open(header) as file:
            content = read_image_member(name, header.file_size, file)
            # The checksum distinguishes a non-image from an image whose signature is damaged.
            if content is None and header.file_size <= MAX_MEMBER_BYTES:
                while file.read(_CHUNK_BYTES):
                    pass
            return content
    except Exception as error:  # each codec has its own types
        method_name = _METHOD_NAMES.get(header.compress_type)
        if isinstance(error, NotImplementedError) and method_name:
            return ImageError(
                f"{method_name} compression is not supported: "
                "extract the zip file, or compress it with Deflate"
            )
        return ImageError(f"cannot read the member: {describe_error(error)}")
