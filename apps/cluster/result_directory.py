"""The output of `hfi score --ray`: a directory of Parquet files, local or in an object store."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq
from pyarrow import fs

from hfi.apps.cluster.object_store import Location
from hfi.apps.results.migrations import has_missing_columns
from hfi.apps.results.records import FIELDS, Record, build_arrow_table
from hfi.apps.results.resume import ResumeIndex

# Readers of Parquet data sets ignore names that start with "_".
_PARTIAL_NAME = "_rewrite.partial"
_OMITTED_EXTENSION = "omitted"
_REQUIRED_COLUMNS = {"path", "settings", "verdict", "error"}


@dataclass(frozen=True)
class ResultDirectory:
    location: Location

    def is_unused(self) -> bool:
        return not self._list_entries()

    def load_index(self, index: ResumeIndex) -> None:
        """Also delete each file that a kill left incomplete, so that its rows are scored again."""
        for info in self._list_entries():
            if info.base_name == _PARTIAL_NAME or not self._is_complete(info):
                self.location.file_system.delete_file(info.path)
            else:
                is_omitted = info.extension == _OMITTED_EXTENSION
                index.load_store(info.path, self._read_file(info.path), info.mtime_ns, is_omitted)

    def read_records(self) -> Iterator[Record]:
        """Yield all rows, including those that `--only` left out."""
        for info in self._list_entries():
            yield from self._read_file(info.path)

    def write_omitted_records(self, name: str, records: Sequence[Record]) -> None:
        """Store rows that `--only` left out. A retried task passes the same `name`."""
        self.location.file_system.create_dir(self.location.path)
        self._write_file(f"_{name}.{_OMITTED_EXTENSION}", records)

    def remove_obsolete_rows(self, index: ResumeIndex) -> None:
        """Also add the newer columns to older files: readers take the first file's schema."""
        file_system = self.location.file_system
        for info in self._list_entries():
            with file_system.open_input_file(info.path) as file:
                is_outdated = has_missing_columns(pq.read_schema(file).names)
            if is_outdated or index.has_obsolete_rows(info.path):
                records = [
                    record
                    for position, record in enumerate(self._read_file(info.path))
                    if not index.is_obsolete(info.path, position)
                ]
                file_system.move(self._write_file(_PARTIAL_NAME, records), info.path)

    def _list_entries(self) -> list[Any]:
        file_system, path = self.location.file_system, self.location.path
        if file_system.get_file_info(path).is_file:
            raise ValueError(f"{path} is a file, but --ray writes a directory")
        return list(file_system.get_file_info(fs.FileSelector(path, allow_not_found=True)))

    def _is_complete(self, info: Any) -> bool:
        if info.is_file and info.extension in ("parquet", _OMITTED_EXTENSION):
            with self.location.file_system.open_input_file(info.path) as file:
                if file.read(4) in (b"", b"PAR1"):
                    return bool(file.seek(max(info.size - 4, 0)) > 4 and file.read(4) == b"PAR1")
        raise ValueError(f"{info.path} is not a result file")

    def _read_file(self, path: str) -> Iterator[Record]:
        with self.location.file_system.open_input_file(path) as file:
            parquet_file = pq.ParquetFile(file)
            if not _REQUIRED_COLUMNS <= set(parquet_file.schema_arrow.names) <= set(FIELDS):
                raise ValueError(f"{path} is not a result file")
            for batch in parquet_file.iter_batches():
                yield from batch.to_pylist()

    def _write_file(self, name: str, records: Sequence[Record]) -> str:
        path = posixpath.join(self.location.path, name)
        pq.write_table(build_arrow_table(records), path, filesystem=self.location.file_system)
        return path
