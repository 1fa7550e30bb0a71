"""Checks a command's output path before any work is done."""

from pathlib import Path


def check_output_path(path: Path, overwrite: bool, overwrite_flags: str = "--overwrite") -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"the output path must be a file in an existing directory; got {path}")
    if path.is_file() and not overwrite:
        raise ValueError(f"the output file {path} exists: pass {overwrite_flags} or another path")
