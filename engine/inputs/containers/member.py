"""Image detection and the size limit for members, shared by the container readers."""

import re
from typing import IO

from hfi.common.errors import ImageError, ImageTooLargeError
from hfi.inputs import decoding, formats

MAX_MEMBER_BYTES = 256_000_000
Member = tuple[str, bytes | ImageError]
# Captions and hashes match these formats' two-byte signatures, so more of the header must match.
_STRICT_SIGNATURES = {
    b"BM": re.compile(rb"BM.{13}\0\0\0", re.DOTALL),
    b"P": re.compile(rb"P[1-6f]\s+(#|\d+\s+\d+\s)"),
}


def has_image_signature(content: bytes) -> bool:
    for prefix, pattern in _STRICT_SIGNATURES.items():
        if content.startswith(prefix):
            return pattern.match(content) is not None
    return decoding.find_opener(content[: decoding.HEADER_BYTES]) is not None


def read_image_member(name: str, byte_count: int, file: IO[bytes]) -> bytes | ImageError | None:
    """Return None unless the member has an image's suffix or signature."""
    header = file.read(decoding.HEADER_BYTES)
    if not formats.has_image_suffix(name) and not has_image_signature(header):
        return None
    return get_size_error(byte_count) or header + file.read(byte_count)


def get_size_error(byte_count: int) -> ImageError | None:
    if byte_count <= MAX_MEMBER_BYTES:
        return None
    return ImageTooLargeError(
        f"too large: {byte_count} bytes; the limit is {MAX_MEMBER_BYTES} per member"
    )


def describe_error(error: Exception) -> str:
    message = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return message.splitlines()[0]
