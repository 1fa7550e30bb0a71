"""Rows as a table, JSON Lines or NUL-terminated paths. `csv_format.py` has CSV."""

import json
import os
from collections.abc import Iterator
from typing import IO

from hfi.apps.descriptions import get_row_notes
from hfi.apps.escaping import escape_leading_operator, escape_unprintable
from hfi.apps.results.records import Record


class RowFormat:
    def format_header(self) -> str:
        return ""

    def format_row(self, record: Record) -> str:
        raise NotImplementedError

    def encode_text(self, text: str) -> bytes:
        return os.fsencode(text)


class TableFormat(RowFormat):
    def format_header(self) -> str:
        return f"{'score':>9}  {'ae':<9} {'verdict':<16} {'p':>7}  path\n"

    def format_row(self, record: Record) -> str:
        if record["error"]:
            cells = f"{'-':>9}  {'-':<9} {'error':<16} {'-':>7}"
        else:
            verdict = record["verdict"] + (f" ({record['family']})" if record["family"] else "")
            p_value = "-" if record["p_value"] is None else f"{record['p_value']:.2g}"
            cells = f"{record['score']:+9.5f}  {record['ae']:<9} {verdict:<16} {p_value:>7}"
        note = f"  ({'; '.join(notes)})" if (notes := get_row_notes(record)) else ""
        return escape_unprintable(f"{cells}  {record['path']}{note}") + "\n"


class Print0Format(RowFormat):
    """For `xargs -0`. A path that a program would parse as an option starts with `./`."""

    def format_row(self, record: Record) -> str:
        return escape_leading_operator(record["path"], "./") + "\0"


class ResumableFormat(RowFormat):
    line_terminator = "\n"

    def read_rows(self, file: IO[bytes]) -> Iterator[tuple[Record | None, str]]:
        """Yield each row's record and exact text. A header or a blank line has no record.

        A last row that an interrupted write left incomplete is not yielded. Raises `ValueError`
        for a file that is not a result file.
        """
        raise NotImplementedError


class JsonLinesFormat(ResumableFormat):
    _ROW_PREFIX = '{"path": '

    def format_row(self, record: Record) -> str:
        return json.dumps(record) + "\n"

    def encode_text(self, text: str) -> bytes:
        return text.encode()

    def read_rows(self, file: IO[bytes]) -> Iterator[tuple[Record | None, str]]:
        for line_number, line in enumerate(file, 1):
            try:
                content = (text := line.decode()).removeprefix("\ufeff").strip()
                record = json.loads(content) if content else None
            except UnicodeDecodeError:
                raise ValueError(f"line {line_number} is not UTF-8") from None
            except ValueError as error:
                is_row_prefix = self._ROW_PREFIX.startswith(content[: len(self._ROW_PREFIX)])
                if is_row_prefix and "\n" not in text and "\r" not in text:
                    return
                raise ValueError(f"line {line_number} is not one JSON object: {error}") from None
            if content and not isinstance(record, dict):
                raise ValueError(f"line {line_number} is not one JSON object")
            yield record, text
