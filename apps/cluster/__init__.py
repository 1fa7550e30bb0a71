"""Many GPUs and machines, on Ray Data."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from hfi import Engine
from hfi.apps.results.records import build_arrow_table
from hfi.common.extras import report_missing_extras
from hfi.result import COLUMNS

with report_missing_extras():
    import_module("ray")  # before any submodule imports pyarrow, which Ray's extra also installs


class ScoreImages:
    """For `Dataset.map_batches`. Replaces `column` with the result's columns, and keeps the others.

    `column` holds encoded bytes, image cells, arrays or local paths. Other keywords are `Engine`'s.
    """

    def __init__(self, column: str = "bytes", **options: Any) -> None:
        self._column = column
        self.engine = Engine(**options)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        result = self.engine.score(list(batch[self._column]), on_error="report")
        records = [row.record() | {"settings": self.engine.fingerprint} for row in result]
        table = build_arrow_table(records, (*COLUMNS, "settings"))
        kept = {name: batch[name] for name in batch if name != self._column}
        return kept | {name: table[name].combine_chunks() for name in table.column_names}
