"""Records (rows as the commands store them), and the summary of a run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hfi.common.errors import HfiError
from hfi.common.log import log
from hfi.common.text import escape_surrogates
from hfi.inputs.discovery import SkippedFiles
from hfi.result import NUMERIC_DTYPES, Row

Record = dict[str, Any]
# New columns go last, so that a program that reads by position keeps working.
FIELDS = (
    *("path", "score", "ae", "verdict", "family", "p_value", "reason", "error", "settings"),
    *("declared", "directory", "declared_certainty", "edited_with"),
    *("frame_index", "frame_count", "skipped_frame_count", "sha256"),
)
SUMMARY_FIELDS = ("verdict", "family", "error", "declared", "edited_with", "skipped_frame_count")


def create_record(path: str, row: Row, settings: str, directory: str, sha256: str | None) -> Record:
    """`directory` is the base of a relative `path`, and `sha256` the image file's digest."""
    is_relative = "://" not in path and not Path(path).is_absolute()
    extra = {"settings": settings, "directory": directory if is_relative else None}
    return {"path": path, **row.record(), **extra, "sha256": sha256}


def get_working_directory() -> str:
    try:
        return str(Path.cwd())
    except FileNotFoundError:
        raise HfiError("the working directory no longer exists") from None


def matches_filter(record: Record, only: Sequence[str] | None) -> bool:
    fields = {"error": "error", "declared": "declared", "edited": "edited_with"}
    kinds = {record["verdict"], *(kind for kind, name in fields.items() if record.get(name))}
    return not only or bool(kinds.intersection(only))


def build_arrow_table(records: Sequence[Record], names: Iterable[str] = FIELDS) -> Any:
    """Use explicit types, so that a column of nulls has the same schema as any other."""
    import pyarrow as pa

    def build_column(name: str) -> Any:
        values = [record.get(name) for record in records]
        if name in NUMERIC_DTYPES:
            return pa.array(values, pa.from_numpy_dtype(NUMERIC_DTYPES[name]))
        return pa.array([value and escape_surrogates(value) for value in values], pa.string())

    return pa.table({name: build_column(name) for name in names})


class Summary:
    def __init__(self) -> None:
        self.skipped, self.error_count = SkippedFiles(), 0
        self._verdicts, self._families = Counter[str](), Counter[str]()
        self._generators, self._editors = Counter[str](), Counter[str]()
        self._partly_tested_count = 0

    def add_record(self, record: Record) -> None:
        if record["error"]:
            self.error_count += 1
            return
        self._verdicts[record["verdict"]] += 1
        if record["family"]:
            self._families[record["family"]] += 1
        for name, tools in (("declared", self._generators), ("edited_with", self._editors)):
            if record.get(name):
                tools[record[name].partition(" (")[0]] += 1
        if record.get("skipped_frame_count") not in (None, 0, "0"):  # CSV cells are text
            self._partly_tested_count += 1

    def log_counts(self) -> None:
        for line in self._format_lines():
            log.info("%s", line)

    def _format_lines(self) -> Iterator[str]:
        def format_counts(counts: Counter[str]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.most_common(12))

        if self._verdicts:
            yield f"scored {self._verdicts.total()}: {format_counts(self._verdicts)}"
        if self._families:
            yield f"generated, by family: {format_counts(self._families)}"
        for claim, tools in (("generator", self._generators), ("generative edit", self._editors)):
            if tools:
                yield f"{tools.total()} declare a {claim}: {format_counts(tools)}"
        if self._partly_tested_count:
            yield f"{self._partly_tested_count} files have frames that were not tested"
        if self.error_count:
            yield f"{self.error_count} could not be scored"
        if self.skipped:
            yield f"skipped {self.skipped.total()} other files: {self.skipped}"
