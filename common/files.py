"""Atomic file writes, and validation of local paths."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hfi.common.errors import ImageError

# One slash is enough, since `pathlib` collapses the two.
_URL_PREFIX = re.compile(r"[a-z][a-z0-9+.-]+:/|data:image/", re.IGNORECASE)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. It supports one writer at a time.

    A device or a pipe is written directly, and a link is followed: a rename would destroy them.
    """
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is fixed, so that a retry after a crash reclaims the space.
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def reject_url(path: str) -> None:
    if _URL_PREFIX.match(path) and not os.path.lexists(path):
        raise ImageError(
            "URLs are not supported: download the file and pass its path "
            "(`hfi score --ray` reads object stores)"
        )
