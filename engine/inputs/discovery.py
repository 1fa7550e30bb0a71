"""Expands input paths to image files and containers."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from hfi.common.errors import ImageError, ImageTooLargeError
from hfi.common.log import log
from hfi.inputs import decoding, formats


class SkippedFiles(Counter[str]):
    """The number of skipped files, by suffix."""

    def add_file(self, name: str) -> None:
        if not formats.is_metadata_file(name):
            self[PurePath(name).suffix.lower() or "no suffix"] += 1

    def __str__(self) -> str:
        return ", ".join(f"{count} {suffix}" for suffix, count in self.most_common(12))


def find_image_files(
    paths: Iterable[str | os.PathLike[str]],
    skipped: SkippedFiles | None = None,
    extra_suffixes: tuple[str, ...] = (),
) -> Iterator[str]:
    """Yield paths lazily, in name order. A path that is not a directory is yielded unchecked.

    A file in a directory is yielded if it has an image suffix, an image header or one of
    `extra_suffixes`. The others are counted in `skipped` or, if that is None, logged at the end.
    """
    skipped_files = SkippedFiles() if skipped is None else skipped
    visited: set[tuple[int, int]] = set()
    for input_path in (os.fspath(path) for path in paths):
        if not _is_directory(input_path):
            yield input_path
            continue
        for path, is_listable in _walk_directory(input_path, visited):
            has_suffix = formats.has_image_suffix(path) or path.lower().endswith(extra_suffixes)
            has_suffix = has_suffix and not formats.is_metadata_file(path)
            if not is_listable or has_suffix or _has_image_header(path):
                yield path
            else:
                skipped_files.add_file(path)
    if skipped is None and skipped_files:
        log.info("skipped: %s", skipped_files)


def _is_directory(path: str) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  (unlike `Path.is_dir`, it never raises)


def _walk_directory(directory: str, visited: set[tuple[int, int]]) -> Iterator[tuple[str, bool]]:
    """Yield (file, True) and (unlistable directory, False). No directory is visited twice."""
    try:
        status = Path(directory).stat()
        if (status.st_dev, status.st_ino) in visited:
            return
        visited.add((status.st_dev, status.st_ino))
        with os.scandir(directory) as entries:
            paths = sorted(entry.path for entry in entries)
    except OSError as error:
        log.error("cannot list %r: %s", directory, error.strerror)
        yield directory, False
        return
    for path in paths:
        if _is_directory(path):
            yield from _walk_directory(path, visited)
        else:
            yield path, True


def _has_image_header(path: str) -> bool:
    try:
        with decoding.open_image(path):
            return True
    except ImageTooLargeError:
        return True
    except ImageError:
        return False
