"""Tar archives: plain or compressed, single or concatenated."""

import tarfile
from collections.abc import Iterator
from typing import IO, Any, Self

from hfi.common.errors import ImageError
from hfi.inputs import formats
from hfi.inputs.containers.decompression import open_decompressed
from hfi.inputs.containers.member import Member, describe_error, read_image_member
from hfi.inputs.discovery import SkippedFiles

_END_MARKER_BYTES = 2 * tarfile.BLOCKSIZE
_MAX_ZERO_RUN_BYTES = 1 << 25
# Writers pad an archive to a whole record. These are the usual values of `tar -b`, in bytes.
_RECORD_SIZES = [count * tarfile.BLOCKSIZE for count in (126, *(1 << i for i in range(5, 16)))]


def read_tar(file: IO[bytes], skipped: SkippedFiles) -> Iterator[Member]:
    validator = _BlockValidator()

    class ValidatedHeader(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: Any) -> Self:
            offset = archive.fileobj.tell()
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                validator.add_unparsed_block(offset, error)
                if isinstance(error, tarfile.SubsequentHeaderError):  # type: ignore[attr-defined]
                    # Damage after an extended header. As this type, tarfile continues searching.
                    raise tarfile.InvalidHeaderError from error  # type: ignore[attr-defined]
                raise
            validator.add_header(offset)
            return header

    stream = open_decompressed(file)
    with tarfile.open(
        fileobj=stream, mode="r|", tarinfo=ValidatedHeader, ignore_zeros=True
    ) as archive:
        while (header := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            yield from validator.pop_errors()
            if header.isfile() and (member_file := archive.extractfile(header)):
                try:
                    content = read_image_member(header.name, header.size, member_file)
                except Exception as error:  # each codec has its own types
                    cause = f"the container ends or is damaged here: {describe_error(error)}"
                    yield header.name, ImageError(cause)
                    return
                if content is None:
                    skipped.add_file(header.name)
                else:
                    yield header.name, content
            elif header.isdir():
                continue
            elif formats.has_image_suffix(header.name):
                yield header.name, ImageError("expected a regular file; got a link or a device")
            else:
                skipped.add_file(header.name)
    yield from validator.pop_errors()


class _BlockValidator:
    """Reports the damage that `tarfile` skips silently: invalid headers, holes and truncation."""

    def __init__(self) -> None:
        self._errors: list[Member] = []
        self._archive_offset = 0  # of the current archive, among concatenated ones
        self._zero_byte_count = 0  # in the run of zero blocks that ends at the current offset
        self._is_damaged = False  # since the last valid header

    def add_header(self, offset: int) -> None:
        self._end_zero_run(offset)
        self._is_damaged = False

    def add_unparsed_block(self, offset: int, error: tarfile.HeaderError) -> None:
        if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
            self._zero_byte_count += tarfile.BLOCKSIZE
            if self._zero_byte_count > _MAX_ZERO_RUN_BYTES:
                raise ValueError(f"over {_MAX_ZERO_RUN_BYTES} zero bytes precede byte {offset}")
            return
        if not isinstance(error, tarfile.EmptyHeaderError):  # type: ignore[attr-defined]
            self._add_error(offset, "a member's header is damaged")
        elif not self._zero_byte_count:
            self._add_error(offset, "the container is truncated: it has no end-of-archive marker")
        self._end_zero_run(offset)

    def pop_errors(self) -> list[Member]:
        errors, self._errors = self._errors, []
        return errors

    def _end_zero_run(self, offset: int) -> None:
        if not self._zero_byte_count:
            return
        archive_size = offset - self._archive_offset
        record_sizes = [tarfile.RECORDSIZE]
        if archive_size > self._zero_byte_count:
            record_sizes += [size for size in _RECORD_SIZES if archive_size % size == 0]
        if self._zero_byte_count - _END_MARKER_BYTES >= max(record_sizes):
            cause = f"{self._zero_byte_count} zero bytes are not padding: members may be missing"
            self._add_error(offset - self._zero_byte_count, cause)
        self._archive_offset, self._zero_byte_count = offset, 0

    def _add_error(self, offset: int, cause: str) -> None:
        if not self._is_damaged:
            self._errors.append((f"byte {offset}", ImageError(cause)))
        self._is_damaged = True
