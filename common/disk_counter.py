"""Counts names in a temporary database, so that memory does not grow with a run."""

import sqlite3

from hfi.common.text import escape_surrogates

_INCREMENT_QUERY = """INSERT INTO counts VALUES (?, 1)
    ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"""


class DiskBackedCounter:
    """Not thread-safe: use it from one thread at a time."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute(
            "CREATE TABLE counts (name TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID"
        )

    def increment_count(self, name: str) -> int:
        """Return the count of `name`, including this occurrence."""
        return int(
            self._database.execute(_INCREMENT_QUERY, (escape_surrogates(name),)).fetchall()[0][0]
        )

    def add_name(self, name: str) -> bool:
        """Return whether this is the first occurrence of `name`."""
        return self.increment_count(name) == 1

    def close(self) -> None:
        self._database.close()
