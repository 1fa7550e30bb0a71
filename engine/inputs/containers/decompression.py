"""Streaming decompression that reads every concatenated stream and verifies every checksum.

`tarfile`'s stream mode stops after the first stream and ignores gzip's checksum. `bz2.open` and
`lzma.open` treat a damaged later stream as the end of the file.
"""

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable
from typing import IO, Any

_CHUNK_BYTES = 1 << 16


def open_decompressed(file: IO[bytes]) -> Any:
    """Detect the codec by content. The result has only `read`, which may return fewer bytes."""
    buffered_file = io.BufferedReader(file)  # type: ignore[type-var]
    header = buffered_file.peek(10)
    if header.startswith(b"\x1f\x8b"):
        return _GzipReader(fileobj=buffered_file)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", header):
        return _MultiStreamReader(buffered_file, bz2.BZ2Decompressor)
    if header.startswith((b"\xfd7zXZ\0", b"\x5d\0\0\x80")):
        return _MultiStreamReader(buffered_file, lzma.LZMADecompressor)
    if header.startswith(b"\x28\xb5\x2f\xfd"):
        if sys.version_info < (3, 14):
            raise ValueError("Zstandard compression requires Python 3.14")
        from compression import zstd

        return _MultiStreamReader(buffered_file, zstd.ZstdDecompressor)
    return buffered_file


class _GzipReader(gzip.GzipFile):
    def read(self, size: int | None = -1) -> bytes:
        """Return short reads: a full read discards the data that precedes an error."""
        return self.read1(size or -1)


class _MultiStreamReader:
    def __init__(self, file: IO[bytes], create_decompressor: Callable[[], Any]) -> None:
        self._file, self._create_decompressor = file, create_decompressor
        self._decompressor = create_decompressor()

    def read(self, size: int) -> bytes:
        while True:
            compressed = b""
            if self._decompressor.eof:
                compressed = self._decompressor.unused_data
                while not (compressed := compressed.lstrip(b"\0")):  # padding between streams
                    if not (compressed := self._file.read(_CHUNK_BYTES)):
                        return b""
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input and not (
                compressed := self._file.read(_CHUNK_BYTES)
            ):
                raise EOFError("the compressed stream is truncated")
            if data := self._decompressor.decompress(compressed, size):
                return bytes(data)
