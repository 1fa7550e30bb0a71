"""Lists a run's input files, and the images in them."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import IO, NamedTuple

from hfi import ImageError
from hfi.apps.results.resume import ResumeIndex
from hfi.common.disk_counter import DiskBackedCounter
from hfi.common.files import reject_url
from hfi.inputs import containers
from hfi.inputs.discovery import SkippedFiles, find_image_files


class InputFile(NamedTuple):
    path: str  # the value of the `path` column
    key: str  # from `ResumeIndex.get_file_key`
    local_path: str | None  # None in an object store
    open_file: Callable[[str], IO[bytes]] = containers.open_local_file  # takes `path`


class Entry(NamedTuple):
    """One input, which becomes one row."""

    file: InputFile
    member: str  # `::name` in a container, or ""
    item: str | bytes | ImageError  # the engine's input
    is_missing: bool = False


def list_local_files(
    paths: Iterable[str], index: ResumeIndex, skipped: SkippedFiles
) -> Iterator[InputFile]:
    """Yield each file once, even if several of `paths` resolve to it."""

    def register_directories() -> Iterator[str]:
        for path in paths:
            if os.path.isdir(path):  # noqa: PTH112  (unlike `Path.is_dir`, it never raises)
                index.start_directory(path)
            yield path

    with closing(DiskBackedCounter()) as keys:
        for path in find_image_files(
            register_directories(), skipped, extra_suffixes=containers.SUFFIXES
        ):
            if keys.add_name(key := index.get_file_key(path)):
                yield InputFile(path, key, path)


def read_entries(
    files: Iterable[InputFile], index: ResumeIndex, skipped: SkippedFiles
) -> Iterator[Entry]:
    for file in files:
        if not containers.is_container(file.path):
            yield _read_image_file(file)
            continue
        has_errors = False
        for path, content in containers.read_members(file.path, skipped, file.open_file):
            has_errors |= isinstance(content, ImageError)
            yield Entry(file, path.removeprefix(file.path), content)
        index.finish_container(file.key, has_errors)


def _read_image_file(file: InputFile) -> Entry:
    if file.local_path is not None:
        return Entry(file, "", file.local_path, not os.path.lexists(file.local_path))
    try:
        with file.open_file(file.path) as stream:
            return Entry(file, "", stream.read())
    except OSError as error:
        cause = f"cannot read the file: {error}"
        return Entry(file, "", ImageError(cause), isinstance(error, FileNotFoundError))


def require_input(
    entries: Iterator[Entry], skipped: SkippedFiles, must_exist: bool
) -> Iterator[Entry]:
    """Raise unless there is an input. With `must_exist`, a mistyped path does not count."""
    buffered_entries = []
    for entry in entries:
        buffered_entries.append(entry)
        is_regular_file = not entry.member and os.path.isfile(entry.file.path)  # noqa: PTH113
        if not must_exist or isinstance(entry.item, bytes) or is_regular_file:
            return chain(buffered_entries, entries)
    for entry in buffered_entries:
        reject_url(entry.file.path)
    raise ValueError("no image files were found" + (f" (skipped: {skipped})" if skipped else ""))


def count_images(paths: Sequence[str]) -> int | None:
    """Return None if there is a container, which would have to be read."""
    image_count = 0
    for path in find_image_files(paths, SkippedFiles(), extra_suffixes=containers.SUFFIXES):
        if containers.is_container(path):
            return None
        image_count += 1
    return image_count
