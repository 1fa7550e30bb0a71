"""Decides which stored rows `--resume` keeps.

A stored row is kept if it has a score and its image's SHA-256 is unchanged. Any other row is
obsolete once its input has been read again, and is removed after the new rows are written.
"""

import json
import math
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from typing import Any

from hfi import Engine
from hfi.apps.results import migrations
from hfi.apps.results.records import SUMMARY_FIELDS, Record, matches_filter
from hfi.common.precision import PRECISIONS
from hfi.common.text import escape_surrogates, unescape_text
from hfi.inputs.containers import split_member_path

# `store` names the file that holds a row, and `position` counts that file's rows from 0.
_SCHEMA = """
CREATE TABLE rows (
    id INTEGER PRIMARY KEY, store TEXT, position INTEGER, file_key TEXT, member TEXT,
    sha256 TEXT, error TEXT, is_reusable INTEGER, state INTEGER, summary TEXT);
CREATE INDEX by_image ON rows (file_key, member);
CREATE INDEX by_position ON rows (store, position);
"""
_IMAGE_CONDITION = "file_key = ? AND member = ?"
ExportedRow = tuple[Any, ...]


class _State(IntEnum):
    UNVISITED = 0
    KEPT = 1
    OBSOLETE = 2


@dataclass
class ResumeChecks:
    """What the stored rows require of the engine that adds to them."""

    fingerprints: set[str] = field(default_factory=set)
    # Rows of 0.1.0 have no `directory`. The first and the last of them: (path, score).
    unanchored_rows: list[tuple[str, float]] = field(default_factory=list)

    def verify_engine(self, engine: Engine) -> None:
        if self.fingerprints - {engine.fingerprint}:
            raise ValueError(
                "it was written with other settings, weights or verdict rules "
                f"(got settings={', '.join(sorted(map(str, self.fingerprints)))}; "
                f"expected {engine.fingerprint})"
            )
        tolerance = PRECISIONS[engine.precision].tolerance
        for path, score in self.unanchored_rows:
            (row,) = engine.score([path], on_error="report")
            if not math.isclose(row.score, score, abs_tol=tolerance):
                raise ValueError(
                    f"{path} is another file here (got score={row.score:.5f}; "
                    f"expected {score:.5f}): resume from the original working directory"
                )


class ResumeIndex:
    """The stored rows, in a temporary database. Thread-safe.

    Args:
        working_directory: The base of this run's relative paths.
        only: The kinds of row that this run writes, as given to `--only`.
    """

    def __init__(self, working_directory: str, only: Sequence[str] | None = None) -> None:
        self.working_directory, self.checks = working_directory, ResumeChecks()
        self._only, self._lock = only, threading.Lock()
        self._resolve_directory = lru_cache(4096)(os.path.realpath)
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_SCHEMA)

    def get_file_key(self, path: str, directory: str | None = None) -> str:
        """Return one key for all spellings of a path, also through links to directories."""
        path = unescape_text(path)
        if "://" in path:
            return escape_surrogates(path)
        file = Path(unescape_text(directory or self.working_directory), path)
        return escape_surrogates(str(Path(self._resolve_directory(file.parent), file.name)))

    def load_store(
        self, store: str, records: Iterable[Record], modified_ns: int, is_omitted: bool = False
    ) -> None:
        """Index one file's rows. `is_omitted` marks a file of rows that `--only` omitted."""
        for position, record in enumerate(records):
            path, member = split_member_path(unescape_text(record["path"]))
            file_key = self.get_file_key(path, record.get("directory"))
            self._add_checks(record, file_key, bool(member))
            is_reusable = bool(record["verdict"] or record["error"])  # a user may have cleared it
            is_reusable &= not (is_omitted and matches_filter(record, self._only))
            is_reusable &= not migrations.is_stale_row_without_sha256(record, file_key, modified_ns)
            image = file_key, _normalize_text(member)
            # A run that was killed before it removed obsolete rows leaves the newer one last.
            self._set_state(_State.OBSOLETE, f"{_IMAGE_CONDITION} AND +store = ?", *image, store)
            error = _normalize_text(record["error"]) if record["error"] else None
            summary = json.dumps({name: record.get(name) for name in SUMMARY_FIELDS})
            values = record.get("sha256"), error, is_reusable, _State.UNVISITED, summary
            self.import_rows([(None, store, position, *image, *values)])

    def reuse_score(
        self, file_key: str, member: str, sha256: str | None, is_missing: bool = False
    ) -> bool:
        """Keep the image's stored score if it is valid, and make its other rows obsolete.

        A file that no longer exists keeps its score. `sha256` is None if it cannot be read.
        """
        image = file_key, _normalize_text(member)
        self._set_state(_State.OBSOLETE, f"{_IMAGE_CONDITION} AND state != ?", *image, _State.KEPT)
        condition = "error IS NULL AND (? OR is_reusable AND coalesce(sha256, ?) = ?)"
        return self._keep_row(file_key, member, condition, is_missing, sha256, sha256)

    def reuse_error(self, file_key: str, member: str, sha256: str | None, error: str) -> bool:
        """Keep the stored error row of an input that has failed again in the same way."""
        condition = "error = ? AND is_reusable AND (sha256 IS NULL OR sha256 = ?)"
        return self._keep_row(file_key, member, condition, _normalize_text(error), sha256)

    def finish_container(self, file_key: str, has_errors: bool) -> None:
        """Make the rows of absent members obsolete. A damaged container keeps their scores."""
        condition = "file_key = ? AND state = ? AND (error IS NOT NULL OR NOT ?)"
        self._set_state(_State.OBSOLETE, condition, file_key, _State.UNVISITED, has_errors)

    def start_directory(self, path: str) -> None:
        """Make a directory's error rows obsolete: scanning it finds those that still apply."""
        resolved = path if "://" in path else os.path.realpath(Path(self.working_directory, path))
        prefix = _normalize_text(resolved).rstrip("/")
        self._set_state(
            _State.OBSOLETE,
            # "0" follows "/" in ASCII, so the range holds the paths under `prefix`.
            "(file_key = ? OR file_key BETWEEN ? AND ?) AND state = ? AND error IS NOT NULL",
            *(self.get_file_key(path), f"{prefix}/", f"{prefix}0", _State.UNVISITED),
        )

    def is_obsolete(self, store: str, position: int) -> bool:
        query = "SELECT 1 FROM rows WHERE store = ? AND position = ? AND state = ?"
        return bool(self._execute(query, store, position, _State.OBSOLETE))

    def has_obsolete_rows(self, store: str) -> bool:
        query = "SELECT 1 FROM rows WHERE store = ? AND state = ? LIMIT 1"
        return bool(self._execute(query, store, _State.OBSOLETE))

    def read_kept_records(self) -> Iterator[Record]:
        """Yield `SUMMARY_FIELDS` of each row that is not obsolete. Call it when scoring is done."""
        query = "SELECT summary FROM rows WHERE state != ?"
        for (summary,) in self._database.execute(query, (_State.OBSOLETE,)):
            yield json.loads(summary)

    def export_rows(self, file_key: str) -> list[ExportedRow]:
        """Return one input file's rows and their states, for an index in another process."""
        return self._execute("SELECT * FROM rows WHERE file_key = ?", file_key)

    def import_rows(self, rows: Iterable[ExportedRow]) -> None:
        """Add rows, or update their states. A row that any worker has kept stays kept."""
        statement = """INSERT INTO rows VALUES (?,?,?,?,?,?,?,?,?,?)
            ON CONFLICT (id) DO UPDATE SET state = excluded.state WHERE state != ?"""
        for row in rows:
            self._execute(statement, *row, _State.KEPT)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _add_checks(self, record: Record, file_key: str, is_member: bool) -> None:
        self.checks.fingerprints.add(record["settings"])
        directory = unescape_text(record.get("directory") or self.working_directory)
        if not Path(directory).is_dir():
            raise ValueError(
                f"its paths are relative to {directory}, which does not exist: "
                "create a symbolic link from that path to the new location"
            )
        is_scored_file = not record["error"] and not is_member
        if is_scored_file and migrations.is_row_without_directory(record, file_key):
            row = unescape_text(file_key), float(record["score"])
            self.checks.unanchored_rows[1:] = [row]

    def _keep_row(self, file_key: str, member: str, condition: str, *parameters: Any) -> bool:
        query = f"SELECT max(id) FROM rows WHERE {_IMAGE_CONDITION} AND {condition}"
        ((row_id,),) = self._execute(query, file_key, _normalize_text(member), *parameters)
        if row_id is not None:
            self._set_state(_State.KEPT, "id = ?", row_id)
        return row_id is not None

    def _set_state(self, state: _State, condition: str, *parameters: Any) -> None:
        self._execute(f"UPDATE rows SET state = ? WHERE {condition}", state, *parameters)

    def _execute(self, statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
        with self._lock:
            return self._database.execute(statement, parameters).fetchall()


def _normalize_text(text: str) -> str:
    return escape_surrogates(unescape_text(text))
