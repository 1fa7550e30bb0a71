"""Maps URIs such as `s3://bucket/key?region=eu-west-1` to PyArrow file systems and their paths."""

import posixpath
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from pyarrow import fs

# Not urllib.parse: a key is taken literally, and may contain "#", "%" or a "?" without options.
_URI = re.compile(r"([^/]+)://([^/]*?)(?:/(.*?))?(\?\w+=.*)?", re.DOTALL)
_CREDENTIALS = re.compile(r"^[^:]*:.*@")


@dataclass(frozen=True)
class Location:
    """A file or directory in a file system."""

    root_uri: str  # `scheme://authority/?options`, with any credentials: never write it to a row
    key: str  # relative to that root

    @classmethod
    def parse_uri(cls, source: str) -> Self:
        """`source` is a URI or a local path."""
        if "://" not in source or source.startswith("file:///"):
            path = Path(source.removeprefix("file://")).absolute()
            return cls("file:///", str(path).removeprefix("/"))
        if not (match := _URI.fullmatch(source)):
            raise ValueError(f"{source!r} is neither a local path nor a URI")
        scheme, authority, key, options = match.groups("")
        return cls(f"{scheme}://{authority}/{options}", key)

    @property
    def uri(self) -> str:
        """Without the credentials and the options, which may hold secrets."""
        scheme, _, remainder = self.root_uri.partition("://")
        return f"{scheme}://{_CREDENTIALS.sub('', remainder.partition('/')[0])}/{self.key}"

    @property
    def file_system(self) -> Any:
        return _open_file_system(self.root_uri)[0]

    @property
    def path(self) -> str:
        """In `file_system`'s convention: `bucket/key` on S3, `/key` on HDFS."""
        return f"{self._root_path}{self.key}".rstrip("/") or "/"

    @property
    def _root_path(self) -> str:
        return posixpath.join(_open_file_system(self.root_uri)[1], "")

    def open_file(self) -> Any:
        return self.file_system.open_input_file(self.path)

    def is_directory(self) -> bool:
        return bool(self.file_system.get_file_info(self.path).type == fs.FileType.Directory)

    def list_files(self) -> list[Self]:
        """The files under this directory at any depth, sorted."""
        infos = self.file_system.get_file_info(fs.FileSelector(self.path, recursive=True))
        paths = sorted(info.path for info in infos if info.is_file)
        return [replace(self, key=path.removeprefix(self._root_path)) for path in paths]


@cache
def _open_file_system(root_uri: str) -> tuple[Any, str]:
    """The file system and the root's path in it. Cached, since S3 looks up the bucket's region."""
    file_system, root_path = fs.FileSystem.from_uri(root_uri)
    return file_system, root_path
