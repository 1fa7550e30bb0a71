"""The outputs of `hfi score`: standard output or a result file."""

import csv
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from hfi import Engine
from hfi.apps.cli import row_formats
from hfi.apps.cli.csv_format import CsvFormat
from hfi.apps.cli.journal import Journal, ParquetJournal, SidecarJournal
from hfi.apps.cli.output_path import check_output_path
from hfi.apps.escaping import escape_unprintable
from hfi.apps.results.records import Record, matches_filter
from hfi.apps.results.resume import ResumeIndex

_FORMATS = {
    "table": row_formats.TableFormat,
    "csv": CsvFormat,
    "jsonl": row_formats.JsonLinesFormat,
    "print0": row_formats.Print0Format,
}
_FORMAT_BY_SUFFIX = {".csv": "csv", ".parquet": "parquet"}
_FORMAT_BY_SUFFIX |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl")
_RESUMABLE_FORMATS = ("csv", "jsonl", "parquet")


def get_format_name(arguments: Namespace) -> str:
    suffix = Path(arguments.output or "").suffix.lower()
    return str(arguments.format or _FORMAT_BY_SUFFIX.get(suffix, "table"))


def check_output_options(arguments: Namespace) -> None:
    format_name = get_format_name(arguments)
    can_resume = arguments.output and format_name in _RESUMABLE_FORMATS
    if arguments.resume and arguments.overwrite:
        raise ValueError("--resume and --overwrite are mutually exclusive")
    if arguments.resume and not can_resume:
        raise ValueError(
            "--resume requires -o with format csv, jsonl or parquet; "
            f"got output={arguments.output!r}, format={format_name}"
        )
    if not arguments.output:
        if format_name == "parquet":
            raise ValueError("--format parquet requires an output file: pass -o FILE")
        return
    paths = [Path(arguments.output)]
    if format_name == "parquet":
        paths.append(ParquetJournal.get_sidecar_path(paths[0]))
    for path in paths:
        check_output_path(path, arguments.overwrite or arguments.resume, "--resume or --overwrite")


class StandardOutput:
    def __init__(self, format_name: str, only: Sequence[str] | None) -> None:
        self._format, self._only = _FORMATS[format_name](), only
        print(self._format.format_header(), end="", flush=True)

    def write_record(self, record: Record) -> None:
        if not matches_filter(record, self._only):
            return
        line = self._format.format_row(record)
        if sys.stdout.isatty():
            print(escape_unprintable(line[:-1]), flush=True)
        else:
            sys.stdout.buffer.write(self._format.encode_text(line))
            sys.stdout.buffer.flush()

    def finish_writing(self, index: ResumeIndex) -> None:
        """Nothing is stored, so no row is obsolete."""


class ResultFile:
    """The rows that `--only` selects. The others go to `FILE.omitted`, for `--resume`."""

    def __init__(self, path: Path, format_name: str, only: Sequence[str] | None) -> None:
        self._path, self._only = path, only
        is_parquet = format_name == "parquet"
        self._is_new = not path.exists() and not ParquetJournal.get_sidecar_path(path).exists()
        journal = ParquetJournal(path) if is_parquet else Journal(path, _FORMATS[format_name]())
        self._journals = {"selected": journal}
        omitted_path = path.with_name(f"{path.name}.omitted")
        # `-o /dev/stdout` is a regular file under `>`, but has no directory for a sidecar.
        can_resume = journal.is_regular_file and not path.absolute().is_relative_to("/dev")
        if can_resume and format_name in _RESUMABLE_FORMATS and (only or omitted_path.exists()):
            self._journals["omitted"] = SidecarJournal(omitted_path)

    def clear_rows(self) -> None:
        for journal in reversed(self._journals.values()):
            journal.clear_rows()

    def load_stored_rows(self, index: ResumeIndex, engine: Engine) -> None:
        """Load the stored rows into `index`. A file that is rejected is left unchanged."""
        if self._is_new:  # omitted rows of a deleted result file do not count
            self.clear_rows()
            return
        try:
            for store, journal in self._journals.items():
                modified_ns = journal.get_modified_ns()
                index.load_store(store, journal.read_records(), modified_ns, store == "omitted")
            index.checks.verify_engine(engine)
        except (csv.Error, KeyError, TypeError, ValueError) as error:
            cause = f"a row has no {error} field" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot resume {self._path}: {cause}") from None
        for journal in self._journals.values():
            journal.start_appending()

    def write_record(self, record: Record) -> None:
        store = "selected" if matches_filter(record, self._only) else "omitted"
        if store in self._journals:
            self._journals[store].write_record(record)

    def finish_writing(self, index: ResumeIndex) -> None:
        for store, journal in self._journals.items():
            has_obsolete_rows = index.has_obsolete_rows(store)
            journal.finish_writing(partial(index.is_obsolete, store) if has_obsolete_rows else None)

    def close(self) -> None:
        for journal in self._journals.values():
            journal.close()
