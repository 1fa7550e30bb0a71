"""An append-only result file that can be resumed after the process is killed at any point."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from itertools import batched, count
from pathlib import Path

from hfi.apps.cli.row_formats import JsonLinesFormat, ResumableFormat, RowFormat
from hfi.apps.results.records import FIELDS, Record, build_arrow_table
from hfi.common.errors import HfiError
from hfi.common.files import write_atomically

_ROW_GROUP_SIZE = 10_000
IsObsolete = Callable[[int], bool]  # takes a record's zero-based position in the file


class Journal:
    """Appends complete rows. Call `clear_rows`, or `read_records` and then `start_appending`."""

    def __init__(self, path: Path, row_format: RowFormat) -> None:
        self._path, self._format = path, row_format
        self._valid_size, self._needs_terminator = 0, False
        self._file = path.open("ab", buffering=0)
        self.is_regular_file = path.is_file()  # not /dev/stdout or a pipe
        try:
            if self.is_regular_file:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise HfiError(f"another run is writing {path}") from None

    def get_modified_ns(self) -> int:
        return self._path.stat().st_mtime_ns

    def clear_rows(self) -> None:
        self._valid_size, self._needs_terminator = 0, False
        self.start_appending()

    def read_records(self) -> Iterator[Record]:
        self._valid_size = 0
        for record, text in self._read_rows():
            self._valid_size += len(self._format.encode_text(text))
            self._needs_terminator = not text.endswith(("\r", "\n"))
            if record is not None:
                yield record

    def start_appending(self) -> None:
        """Drop an incomplete last row, and add a missing header or final newline."""
        self._truncate(self._valid_size)
        if not self._valid_size:
            self._append(self._format.format_header())
        elif self._needs_terminator and isinstance(self._format, ResumableFormat):
            self._append(self._format.line_terminator)

    def write_record(self, record: Record) -> None:
        self._append(self._format.format_row(record))

    def finish_writing(self, is_obsolete: IsObsolete | None) -> None:
        """Remove obsolete rows, if there are any. All other text is copied unchanged."""
        if is_obsolete is None:
            return
        positions = count()
        with write_atomically(self._path) as partial_path, partial_path.open("wb") as file:
            shutil.copymode(self._path, partial_path)
            for record, text in self._read_rows():
                if record is None or not is_obsolete(next(positions)):
                    file.write(self._format.encode_text(text))

    def close(self) -> None:
        self._file.close()

    def _read_rows(self) -> Iterator[tuple[Record | None, str]]:
        assert isinstance(self._format, ResumableFormat)
        if self.is_regular_file:
            with self._path.open("rb") as file:
                yield from self._format.read_rows(file)

    def _append(self, text: str) -> None:
        data, size = self._format.encode_text(text), os.fstat(self._file.fileno()).st_size
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._truncate(size)
            raise HfiError(
                f"cannot write {self._path}: {error.strerror}. It has no partial row; "
                "continue with --resume"
            ) from None

    def _truncate(self, size: int) -> None:
        if self.is_regular_file and size != os.fstat(self._file.fileno()).st_size:
            self._file.truncate(size)


class SidecarJournal(Journal):
    """JSON Lines beside a result file. It is deleted when it has no rows."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, JsonLinesFormat())

    def close(self) -> None:
        if self._path.exists() and self._path.stat().st_size == 0:
            self._path.unlink()
        super().close()


class ParquetJournal(SidecarJournal):
    """Parquet cannot be appended to, so new rows are buffered in a sidecar until the run ends."""

    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        self._parquet, self._output_path = pyarrow.parquet, path
        super().__init__(self.get_sidecar_path(path))

    @staticmethod
    def get_sidecar_path(path: Path) -> Path:
        return path.with_name(f"{path.name}.rows.jsonl")

    def get_modified_ns(self) -> int:
        return (self._output_path if self._output_path.is_file() else self._path).stat().st_mtime_ns

    def clear_rows(self) -> None:
        if self._output_path.is_file():
            self._output_path.resolve().unlink()
        super().clear_rows()

    def read_records(self) -> Iterator[Record]:
        # Python opens the files: pyarrow rejects a path that is not UTF-8.
        if self._output_path.is_file():
            with self._output_path.open("rb") as file:
                for batch in self._parquet.ParquetFile(file).iter_batches(_ROW_GROUP_SIZE):
                    if unknown_columns := set(batch.column_names).difference(FIELDS):
                        raise ValueError(
                            f"unexpected column {min(unknown_columns)!r}; "
                            "expected only columns that `hfi score` writes"
                        )
                    yield from batch.to_pylist()
        yield from super().read_records()

    def finish_writing(self, is_obsolete: IsObsolete | None) -> None:
        records = (
            record
            for position, record in enumerate(self.read_records())
            if is_obsolete is None or not is_obsolete(position)
        )
        with (
            write_atomically(self._output_path) as partial_path,
            partial_path.open("wb") as file,
            self._parquet.ParquetWriter(file, build_arrow_table([]).schema) as writer,
        ):
            for group in batched(records, _ROW_GROUP_SIZE):
                writer.write_table(build_arrow_table(group))
        self._path.unlink()
