"""The artifact directory: files that are created once, and a manifest of their cache keys."""

import errno
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from hfi.common.errors import ArtifactError
from hfi.common.files import write_atomically
from hfi.common.log import log
from hfi.common.migrations import add_missing_versions

MANIFEST_FORMAT = 1
_REQUIRED_KEYS = {"models": {"source", "weights", "stages"}, "files": {"sha256"}}
_READ_ONLY_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


class ArtifactStore:
    """A file is valid only if the manifest lists it and its hash matches.

    Writers hold a lock; readers need none, so a complete directory may be read-only. A damaged
    file is an error, unless `repair` is set: then it is recreated.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, repair: bool = False) -> None:
        default_path = os.environ.get("HFI_ARTIFACTS") or user_cache_path("hfi-engine")
        self.path = Path(path or default_path).expanduser().absolute()
        self._repair = repair
        self._lock = FileLock(self.path / ".lock")
        self._manifest_path = self.path / "manifest.json"

    def is_empty(self) -> bool:
        return not self._read_manifest()["models"]

    def get_entry(self, section: str, key: str) -> dict[str, Any] | None:
        entry: dict[str, Any] | None = self._read_manifest()[section].get(key)
        if entry is None:
            return None
        if isinstance(entry, dict) and _REQUIRED_KEYS[section] <= entry.keys():
            return add_missing_versions(section, entry)
        if self._repair:
            return None
        raise self._create_damage_error(f"the entry for {key} in {self._manifest_path}")

    def set_entry(self, section: str, key: str, entry: Mapping[str, Any] | None) -> None:
        with self.lock_for_writing(key), write_atomically(self._manifest_path) as temporary_path:
            manifest = self._read_manifest()
            manifest[section].pop(key, None)
            if entry is not None:
                manifest[section][key] = entry
            temporary_path.write_text(json.dumps(manifest, indent=1, sort_keys=True))

    def find_file(self, name: str, cache_key: Mapping[str, Any]) -> Path | None:
        """The file's path, or None if it is missing or its entry does not match `cache_key`."""
        entry, path = self.get_entry("files", name), self.path / name
        if entry is None or not path.exists():
            return None
        if stale_keys := [key for key, value in cache_key.items() if entry.get(key) != value]:
            key = stale_keys[0]
            message = "%s is stale and is not used: it has %s=%r; expected %r"
            log.warning(message, path, key, entry.get(key), cache_key[key])
            return None
        if _compute_sha256(path) != entry["sha256"]:
            if not self._repair:
                raise self._create_damage_error(path)
            log.warning("%s is damaged (SHA-256 mismatch) and will be recreated", path)
            return None
        return path

    def get_or_create_file(
        self, name: str, cache_key: Mapping[str, Any], write_file: Callable[[Path], object]
    ) -> Path:
        """The file's path. `write_file(path)` creates it if `find_file` returns None."""
        initial_entry = self.get_entry("files", name)
        if path := self.find_file(name, cache_key):
            return path
        if self.writable_store is not self:
            return self.writable_store.get_or_create_file(name, cache_key, write_file)
        with self.lock_for_writing(name):
            if self.get_entry("files", name) != initial_entry and (
                path := self.find_file(name, cache_key)
            ):
                return path  # another process created it before the lock was acquired
            self.set_entry("files", name, None)
            with write_atomically(self.path / name) as temporary_path:
                write_file(temporary_path)
                sha256 = _compute_sha256(temporary_path)
            self.set_entry("files", name, {**cache_key, "sha256": sha256})
        return self.path / name

    @cached_property
    def writable_store(self) -> "ArtifactStore":
        """This store or, if it is read-only, a temporary store for the missing files."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            Path(self._lock.lock_file).touch()
        except OSError as error:
            if self._repair or error.errno not in _READ_ONLY_ERRNOS:
                raise ArtifactError(f"cannot write to {self.path}: {error}") from error
            log.warning(
                "%s is read-only and incomplete, so every start recreates the missing files. "
                "`hfi-export` completes it",
                self.path,
            )
            self._temporary_directory = TemporaryDirectory(prefix="hfi-artifacts-")
            return ArtifactStore(self._temporary_directory.name)
        return self

    @contextmanager
    def lock_for_writing(self, description: str) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with self._lock:
                yield
        except OSError as error:
            raise ArtifactError(f"cannot add {description} to {self.path}: {error}") from error

    def _read_manifest(self) -> dict[str, Any]:
        empty_manifest = {"format": MANIFEST_FORMAT, "models": {}, "files": {}}
        try:
            manifest = json.loads(self._manifest_path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return empty_manifest
        except ValueError:
            if self._repair and any(self.path.glob("weights/*.safetensors")):
                # The weights identify an artifact directory. Every file in it is recreated.
                return empty_manifest
            raise self._create_damage_error(self._manifest_path) from None
        if not isinstance(manifest, dict) or not empty_manifest.keys() <= manifest.keys():
            raise ArtifactError(
                f"{self._manifest_path} is not hfi-engine's manifest: choose another directory"
            )
        if manifest["format"] != MANIFEST_FORMAT:
            raise ArtifactError(
                f"{self._manifest_path} has format {manifest['format']}; "
                f"expected {MANIFEST_FORMAT}: upgrade hfi-engine to read it"
            )
        if not all(isinstance(manifest[section], dict) for section in _REQUIRED_KEYS):
            raise self._create_damage_error(self._manifest_path)
        return manifest

    def _create_damage_error(self, description: Path | str) -> ArtifactError:
        return ArtifactError(
            f"{description} is damaged. `hfi-export --out {self.path}` recreates it"
        )


def _compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
