"""A list of paths on standard input."""

import os
import sys
from collections.abc import Iterator, Sequence


def expand_path_list(paths: Sequence[str]) -> Iterator[str]:
    """Yield the arguments, with standard input's lines substituted for `-`."""
    for path in paths:
        if path != "-":
            yield path
            continue
        # Not `sys.stdin` itself: Python aborts at exit if another thread is waiting on that.
        with open(sys.stdin.fileno(), "rb", closefd=False) as lines:
            for line in lines:
                if b"\0" in line:
                    raise ValueError(
                        "standard input must be UTF-8 with one path per line; got a NUL byte"
                    )
                if (name := os.fsdecode(line).removeprefix("\ufeff").rstrip("\r\n")).strip():
                    yield _unquote_path(name)


def _unquote_path(name: str) -> str:
    """Undo the quoting of Windows' "Copy as path", a spreadsheet or `ls`, unless `name` exists."""
    stripped_name = name.strip()
    if os.path.lexists(name):
        return name
    if len(stripped_name) > 2 and stripped_name[0] == stripped_name[-1] == '"':
        return stripped_name[1:-1].replace('""', '"')
    if len(stripped_name) > 2 and stripped_name[0] == stripped_name[-1] == "'":
        return stripped_name[1:-1].replace("'\\''", "'")
    return stripped_name if os.path.lexists(stripped_name) else name
