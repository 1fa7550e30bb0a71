"""Tar shards, zip files and Parquet files, read member by member and never unpacked.

To add a kind of container, write its reader and list its suffixes in `_READERS`. A reader yields
each image or an `ImageError`, counts all other members in `skipped`, and raises on a fatal error.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO

from hfi.common.disk_counter import DiskBackedCounter
from hfi.common.errors import ImageError
from hfi.common.files import reject_url
from hfi.inputs.containers.member import Member, describe_error
from hfi.inputs.containers.parquet import read_parquet
from hfi.inputs.containers.tar import read_tar
from hfi.inputs.containers.zip import read_zip
from hfi.inputs.discovery import SkippedFiles
from hfi.inputs.formats import has_image_suffix

SEPARATOR = "::"
_READERS = {
    **dict.fromkeys((".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz"), read_tar),
    ".zip": read_zip,
    ".parquet": read_parquet,
}
SUFFIXES = tuple(_READERS)
_CONTAINER_END = re.compile(f"({'|'.join(map(re.escape, SUFFIXES))})(?={SEPARATOR})", re.IGNORECASE)


def is_container(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def has_input_suffix(path: str) -> bool:
    """Whether `path` has the suffix of an image or of a container."""
    return has_image_suffix(path) or is_container(path)


def split_member_path(path: str) -> tuple[str, str]:
    """Split `a.tar::b.png` into `a.tar` and `::b.png`. For a plain file the second part is ""."""
    end = match.end() if (match := _CONTAINER_END.search(path)) else len(path)
    return path[:end], path[end:]


def open_local_file(path: str) -> IO[bytes]:
    reject_url(path)
    return Path(path).open("rb")


def read_members(
    path: str, skipped: SkippedFiles, open_file: Callable[[str], IO[bytes]] = open_local_file
) -> Iterator[Member]:
    """Yield each image as `container::member`, and an `ImageError` for what cannot be read."""
    read = next(reader for suffix, reader in _READERS.items() if path.lower().endswith(suffix))
    initial_skipped_count, has_members = skipped.total(), False
    with closing(DiskBackedCounter()) as names:
        try:
            with open_file(path) as file:
                for name, content in read(file, skipped):
                    has_members = True
                    yield f"{path}{SEPARATOR}{_make_unique(name, names)}", content
        except Exception as error:  # each library and each codec has its own types
            yield path, ImageError(f"cannot read the container: {describe_error(error)}")
            return
    if not has_members and skipped.total() == initial_skipped_count:
        skipped.add_file(path)


def _make_unique(name: str, names: DiskBackedCounter) -> str:
    """Append `#2`, `#3`, ... to a name that the container holds more than once."""
    while (occurrence := names.increment_count(name)) > 1:
        if names.increment_count(numbered_name := f"{name}#{occurrence}") == 1:
            return numbered_name
    return name
