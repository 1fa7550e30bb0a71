"""Scores the entries that have no valid row in the result file."""

import hashlib
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hfi import Engine, ImageError
from hfi.apps.results.entries import Entry, InputFile
from hfi.apps.results.records import Record, create_record
from hfi.apps.results.resume import ResumeIndex


def score_entries(
    engine: Engine,
    entries: Iterable[Entry],
    index: ResumeIndex,
    on_progress: Callable[[], None] = lambda: None,
) -> Iterator[Record]:
    """Yield a record for each entry that has no valid row in `index`, in input order."""
    pending: deque[tuple[InputFile, str, str | None]] = deque()

    def select_items() -> Iterator[str | bytes | ImageError]:
        for file, member, item, is_missing in entries:
            # Hashed before it is decoded: a file that changes in between is scored again later.
            sha256 = _compute_sha256(item)
            if index.reuse_score(file.key, member, sha256, is_missing):
                on_progress()
            else:
                pending.append((file, member, sha256))
                yield item

    for row in engine.stream(select_items(), on_error="report"):
        file, member, sha256 = pending.popleft()
        on_progress()
        if not row.error or not index.reuse_error(file.key, member, sha256, row.error):
            path, directory = file.path + member, index.working_directory
            yield create_record(path, row, engine.fingerprint, directory, sha256)


def _compute_sha256(item: str | bytes | ImageError) -> str | None:
    if isinstance(item, bytes):
        return hashlib.sha256(item).hexdigest()
    if isinstance(item, ImageError):
        return None
    try:
        if not stat.S_ISREG(Path(item).stat().st_mode):  # opening a pipe could block
            return None
        with Path(item).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # the engine reports the cause
        return None
