"""Migrations of calibration tables.

They apply when a table is used. The table itself stays as stored, since the fingerprint hashes it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from hfi.detection.evidence import compute_p_value

_V1_TILE_COUNT = 2
_V1_LOG_RATIO_STD = 0.035


def get_table_version(binding: Mapping[str, Any]) -> Any:
    """hfi-engine 0.1.0 stored no version. Its tables are version 1."""
    return binding.get("version", 1)


def convert_v1_symmetry_scores(log_ratios: Iterable[float]) -> list[float]:
    """hfi-engine 0.1.0 stored each image's symmetry score. Later versions store its p-value."""
    return [compute_p_value(ratio, _V1_TILE_COUNT, _V1_LOG_RATIO_STD) for ratio in log_ratios]
