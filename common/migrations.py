"""Migrations of the artifact manifest. They apply on reading, and never rewrite the file."""

from typing import Any


def add_missing_versions(section: str, entry: dict[str, Any]) -> dict[str, Any]:
    """hfi-engine 0.1.0 stored no versions. Its files and its loader are version 1."""
    defaults = {"version": 1, "loader": 1} if section == "models" else {"version": 1}
    return defaults | entry
