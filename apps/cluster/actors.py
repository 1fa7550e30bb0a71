"""The Ray actors of `hfi score --ray`."""

import pickle
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import batched
from typing import Any

import ray

from hfi import Engine
from hfi.apps.cluster.result_directory import ResultDirectory
from hfi.apps.cluster.tasks import BLOCK_SIZE, InputSource, export_stored_rows
from hfi.apps.results.entries import (
    read_entries,
)
from hfi.apps.results.records import (
    build_arrow_table,
    matches_filter,
)
from hfi.apps.results.resume import ExportedRow, ResumeChecks, ResumeIndex
from hfi.apps.results.scoring import score_entries
from hfi.inputs.discovery import SkippedFiles


class TaskReports:
    """Each task's skipped members and stored rows. A retried task replaces its report."""

    def __init__(self) -> None:
        self._reports: dict[str, tuple[Counter[str], list[ExportedRow]]] = {}

    def set_report(self, name: str, skipped: Counter[str], stored_rows: list[ExportedRow]) -> None:
        self._reports[name] = skipped, stored_rows

    def get_reports(self) -> list[tuple[Counter[str], list[ExportedRow]]]:
        return list(self._reports.values())


class ScoreFiles:
    """Workers read the files themselves, so that one that cannot be read is only an error row."""

    def __init__(
        self,
        options: dict[str, Any],
        working_directory: str,
        only: list[str] | None,
        checks: ResumeChecks,
        output: ResultDirectory,
        reports: Any,
    ) -> None:
        self._engine, self._working_directory = Engine(**options), working_directory
        self._only, self._checks, self._output, self._reports = only, checks, output, reports

    def __call__(self, batch: Any) -> Iterator[Any]:
        try:
            self._checks.verify_engine(self._engine)
        except ValueError as error:
            raise ValueError(f"cannot resume: {error}") from None
        self._checks = ResumeChecks()  # once for each worker
        task, skipped = pickle.loads(batch["task"][0].as_py()), SkippedFiles()
        with closing(ResumeIndex(self._working_directory)) as index:
            index.import_rows(task.stored_rows)
            entries = read_entries(map(InputSource.to_input_file, task.sources), index, skipped)
            blocks = batched(score_entries(self._engine, entries, index), BLOCK_SIZE)
            for block_index, records in enumerate(blocks):
                if omitted := [r for r in records if not matches_filter(r, self._only)]:
                    self._output.write_omitted_records(f"{task.name}-{block_index}", omitted)
                yield build_arrow_table([r for r in records if matches_filter(r, self._only)])
            stored_rows = export_stored_rows(index, task.sources)
        ray.get(self._reports.set_report.remote(task.name, skipped, stored_rows))
        yield build_arrow_table([])  # Ray needs a block from every task
