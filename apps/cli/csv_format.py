"""Rows as CSV. A resumed file keeps its columns and dialect, also if a spreadsheet saved it."""

import codecs
import csv
import io
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from hfi.apps.cli.row_formats import ResumableFormat
from hfi.apps.escaping import escape_embedded_formulas, escape_leading_operator
from hfi.apps.results.records import FIELDS, Record
from hfi.common.text import escape_surrogates, unescape_text
from hfi.inputs.containers import split_member_path

_DELIMITERS = ",;\t"
_REQUIRED_COLUMNS = ("path", "score", "verdict", "error", "settings")
_MAX_HEADER_LINE = 20  # titles and notes may precede the header
_UTF16_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_FINGERPRINT = re.compile(r"\bs[0-9a-f]{11}\b")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class CsvFormat(ResumableFormat):
    def __init__(self) -> None:
        self._columns: tuple[str, ...] = FIELDS
        self._delimiter, self._decimal_mark, self._encoding = ",", ".", "utf-8"

    def format_header(self) -> str:
        return ",".join(FIELDS) + "\n"

    def format_row(self, record: Record) -> str:
        cells = (
            self._format_cell(record.get(name), name, is_first=index == 0)
            for index, name in enumerate(self._columns)
        )
        return self._delimiter.join(cells) + self.line_terminator

    def encode_text(self, text: str) -> bytes:
        return text.encode(self._encoding, "surrogateescape")

    def read_rows(self, file: IO[bytes]) -> Iterator[tuple[Record | None, str]]:
        # An empty file, or one that ends inside the default header, has no rows.
        header = self.format_header().encode()
        if len(head := file.read(len(header))) < len(header) and header.startswith(head):
            return
        file.seek(0)
        self._encoding = _UTF16_ENCODINGS.get(head[:2], "utf-8")
        with io.TextIOWrapper(file, self._encoding, "surrogateescape", newline="") as lines:
            preamble = self._read_header(lines)
            yield None, "".join(preamble)
            line_number, directories = len(preamble) + 1, set[str | None]()
            for cells, row_lines, is_closed in self._split_rows(lines):
                text = "".join(row_lines)
                if not is_closed and len(_FINGERPRINT.findall(text)) > 1:
                    raise ValueError(f"a quote on line {line_number} is never closed")
                is_terminated = text.endswith(("\r", "\n"))
                if not is_closed or (not is_terminated and len(cells) < len(self._columns)):
                    return
                if (record := self._parse_record(cells)) is not None:
                    if not is_terminated and self._is_last_cell_truncated(record, directories):
                        return
                    _check_record(record, line_number)
                    directories.add(record.get("directory"))
                yield record, text
                line_number += len(row_lines)

    def _format_cell(self, value: Any, column: str, is_first: bool) -> str:
        if isinstance(value, str):
            text = escape_leading_operator(
                escape_surrogates(value), "./" if column == "path" else "'"
            )
            # A spreadsheet that splits at another delimiter honors only the first cell's quotes.
            if not is_first:
                text = escape_embedded_formulas(text, _DELIMITERS.replace(self._delimiter, ""))
            needs_quotes = any(character in text for character in f'{_DELIMITERS}"\r\n')
        else:
            text = "" if value is None else str(value).replace(".", self._decimal_mark)
            needs_quotes = self._delimiter in text
        return '"' + text.replace('"', '""') + '"' if needs_quotes else text

    def _read_header(self, lines: Iterator[str]) -> list[str]:
        """Adopt the file's columns and dialect. Return its lines up to and including the header."""
        preamble, missing_columns = [], list(_REQUIRED_COLUMNS)
        for line in islice(lines, _MAX_HEADER_LINE):
            preamble.append(line)
            for delimiter in _DELIMITERS:
                columns = tuple(
                    re.sub(r"[\s-]+", "_", name.strip().lower())
                    for name in next(_create_reader([line.lstrip("\ufeff")], delimiter))
                )
                missing = [name for name in _REQUIRED_COLUMNS if name not in columns]
                if not missing:
                    self._columns, self._delimiter = columns, delimiter
                    self.line_terminator = line[len(line.rstrip("\r\n")) :] or "\n"
                    return preamble
                missing_columns = min(missing_columns, missing, key=len)
        raise ValueError(f"its header lacks the columns {', '.join(missing_columns)}")

    def _split_rows(self, lines: Iterator[str]) -> Iterator[tuple[list[str], list[str], bool]]:
        """Yield each row's cells, its lines, and whether all its quotes are closed."""
        row_lines: list[str] = []
        is_exhausted = False

        def record_lines() -> Iterator[str]:
            nonlocal is_exhausted
            for line in lines:
                row_lines.append(line)
                yield line
            is_exhausted = True

        for cells in _create_reader(record_lines(), self._delimiter):
            yield cells, row_lines.copy(), not is_exhausted
            row_lines.clear()

    def _parse_record(self, cells: list[str]) -> Record | None:
        """Return None for a line that the user added, such as a blank one or a total."""
        record: Record = {}
        for name, cell in zip(self._columns, cells + [""] * len(self._columns), strict=False):
            if name in ("verdict", "settings", "sha256"):
                cell = cell.lower()
            record.setdefault(name, (cell if name == "path" else cell.strip()) or None)
        if not (record["settings"] or record["verdict"] or any(map(_FINGERPRINT.fullmatch, cells))):
            return None
        if "," in (record["score"] or ""):
            self._decimal_mark, record["score"] = ",", record["score"].replace(",", ".")
        return record

    def _is_last_cell_truncated(self, record: Record, directories: set[str | None]) -> bool:
        """Distinguish an interrupted write from a file that was saved without a final newline."""
        value = record[column := self._columns[-1]]
        if column == "sha256":
            return len(value) != 64 if value else not record["error"]
        if column == "settings":
            return not _FINGERPRINT.fullmatch(value or "")
        if column == "directory" and value not in (directories - {None}):
            path, _ = split_member_path(unescape_text(record["path"] or ""))
            if not value:
                return not Path(path).is_absolute()
            return not os.path.lexists(Path(unescape_text(value), path))
        return False


def _create_reader(lines: Iterator[str] | list[str], delimiter: str) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _check_record(record: Record, line_number: int) -> None:
    for name in ("path", "settings"):
        if not record[name]:
            raise ValueError(f"line {line_number} has no {name}")
    if not _FINGERPRINT.fullmatch(record["settings"]):
        raise ValueError(
            f"line {line_number} has {record['settings']!r} in the settings column; "
            "expected a fingerprint such as s0123456789a"
        )
    if _UNDECODED_BYTE.search(record["path"] + (record.get("directory") or "")):
        raise ValueError(f"line {line_number} is not UTF-8: save the file as CSV UTF-8")
