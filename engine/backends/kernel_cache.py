"""Keeps compiled Triton kernels in the artifact directory, as a second tier of Triton's cache.

Only device code is stored, and its hash is checked like that of every artifact. Kernels that the
host program compiles are not affected.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from hfi.common.artifact_store import ArtifactStore

_location: ContextVar[tuple[ArtifactStore, str] | None] = ContextVar("location", default=None)
_DefaultManager = knobs.cache.manager_class or FileCacheManager


@contextmanager
def use_kernel_cache(store: ArtifactStore, directory: str) -> Iterator[None]:
    """Load and save the kernels that this thread launches under `directory` of `store`."""
    token = _location.set((store, directory))
    try:
        yield
    finally:
        _location.reset(token)


class _TieredManager(_DefaultManager):  # type: ignore[misc, valid-type]
    """Triton creates one for each cache key. A group is the files of one compiled kernel."""

    def __init__(self, key: str, **options: Any) -> None:
        super().__init__(key, **options)
        self._artifact_key = key[:20]

    def get_group(self, filename: str) -> dict[str, str] | None:
        if location := _location.get():
            store, names = location[0], self._get_artifact_names(filename, location[1])
            paths = {file: store.find_file(name, {}) for file, name in names.items()}
            if all(paths.values()):
                return {file: str(path) for file, path in paths.items()}
        group: dict[str, str] | None = super().get_group(filename)
        if group and filename in group:
            self._save_group(filename, group)
        return group

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        self._save_group(filename, group)
        return super().put_group(filename, group)

    def _save_group(self, filename: str, group: dict[str, str]) -> None:
        if location := _location.get():
            for file, name in self._get_artifact_names(filename, location[1]).items():
                location[0].get_or_create_file(name, {}, partial(shutil.copyfile, group[file]))

    def _get_artifact_names(self, filename: str, directory: str) -> dict[str, str]:
        """Triton's names for a kernel's metadata and binary -> their names in the store."""
        stem = Path(filename).stem
        return {
            stem + suffix: f"{directory}/kernels/{stem}-{self._artifact_key}{suffix}"
            for suffix in (".json", ".cubin")
        }


knobs.cache.manager_class = _TieredManager
