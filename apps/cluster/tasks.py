"""Lists a job's inputs, and divides them into tasks."""

import pickle
import uuid
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any, NamedTuple

import pyarrow as pa

from hfi.apps.cluster.object_store import Location
from hfi.apps.results.entries import (
    InputFile,
    list_local_files,
)
from hfi.apps.results.resume import ExportedRow, ResumeIndex
from hfi.inputs import containers
from hfi.inputs.discovery import SkippedFiles

BLOCK_SIZE = 256  # the most files in a task, and the most rows in one of its output blocks


class InputSource(NamedTuple):
    path: str  # as its rows show it
    key: str  # from `ResumeIndex.get_file_key`
    location: Location

    def to_input_file(self) -> InputFile:
        path, key, location = self
        if "://" in path:
            return InputFile(path, key, None, lambda _: location.open_file())
        local_path = f"/{location.key}"  # absolute: a worker has its own working directory
        return InputFile(path, key, local_path, lambda _: containers.open_local_file(local_path))


class _Task(NamedTuple):
    name: str
    sources: list[InputSource]
    stored_rows: list[ExportedRow]


def list_sources(
    paths: Iterable[str], index: ResumeIndex, skipped: SkippedFiles
) -> Iterator[InputSource]:
    all_paths = list(paths)
    for file in list_local_files((p for p in all_paths if "://" not in p), index, skipped):
        yield InputSource(file.path, file.key, Location.parse_uri(file.path))
    for path in (p for p in all_paths if "://" in p):
        if not (location := Location.parse_uri(path)).is_directory():
            yield InputSource(location.uri, index.get_file_key(location.uri), location)
        else:
            index.start_directory(location.uri)
            for child in location.list_files():
                if containers.has_input_suffix(child.key):
                    yield InputSource(child.uri, index.get_file_key(child.uri), child)
                else:
                    skipped.add_file(child.key)


def export_stored_rows(index: ResumeIndex, sources: Iterable[InputSource]) -> list[ExportedRow]:
    return [row for source in sources for row in index.export_rows(source.key)]


def create_task_blocks(
    sources: list[InputSource], index: ResumeIndex, engine_count: int
) -> list[Any]:
    """Return one Arrow block for each container, and for each group of image files."""
    groups = [[source] for source in sources if containers.is_container(source.path)]
    images = [source for source in sources if not containers.is_container(source.path)]
    group_size = max(min(len(images) // (4 * engine_count), BLOCK_SIZE), 1)
    groups += map(list, batched(images, group_size))
    tasks = (_Task(uuid.uuid4().hex, group, export_stored_rows(index, group)) for group in groups)
    return [pa.table({"task": [pickle.dumps(task)]}) for task in tasks]
