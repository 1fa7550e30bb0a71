"""Calibrations: the user's real images, against which an image's p-value and score are ranked.

A calibration file holds tables. The verdict table has the p-value of each real image under each
autoencoder. A method table has the scores of one method.
"""

import json
import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hfi.common import versions
from hfi.common.files import write_atomically
from hfi.config import compute_min_calibration_size
from hfi.detection import migrations
from hfi.detection.scorer import Scorer
from hfi.models.model import Model

FORMAT_VERSION = 1
Values = NDArray[np.floating]


@dataclass(frozen=True)
class CalibrationTable:
    """P-values or scores of one set of real images. The field names are the file's JSON keys."""

    binding: dict[str, Any]  # the method, and every setting that the values depend on
    fpr: float
    photographs: int  # the number of real images
    autoencoders: list[dict[str, Any]]  # each has the keys label, weights, size and scores

    def __post_init__(self) -> None:
        if not 0 < self.fpr <= 0.5 or self.photographs < compute_min_calibration_size(self.fpr):
            raise ValueError(
                "fpr must be in (0, 0.5] and photographs at least 1 / fpr - 1; "
                f"got fpr={self.fpr}, photographs={self.photographs}"
            )
        if not isinstance(self.binding, dict) or "method" not in self.binding:
            raise ValueError(f"binding must be an object with a 'method' key; got {self.binding!r}")
        for entry in self.autoencoders:
            scores = np.array(entry["scores"], float)
            if not {"weights", "size"} <= entry.keys() or scores.shape != (self.photographs,):
                raise ValueError(
                    f"each autoencoder must have weights, size and {self.photographs} scores; "
                    f"got keys {sorted(entry)} and {scores.size} scores"
                )
            if not np.isfinite(scores).all():
                raise ValueError(f"scores must be finite; got {scores[~np.isfinite(scores)][0]}")

    def get_column(self, autoencoder: Model, size: int | None = None) -> Values | None:
        for entry in self.autoencoders:
            if entry["weights"] == autoencoder.weights_hash and size in (None, entry["size"]):
                return np.array(entry["scores"], float)
        return None


def _create_table(
    binding: dict[str, Any], fpr: float, models: Sequence[Model], sizes: Sequence[int], rows: Values
) -> CalibrationTable:
    autoencoders = [
        {
            "label": model.label,
            "weights": model.weights_hash,
            "size": size,
            "scores": column.tolist(),
        }
        for model, size, column in zip(models, sizes, rows.T, strict=True)
    ]
    return CalibrationTable(binding, fpr, len(rows), autoencoders)


def create_verdict_table(
    models: Sequence[Model], sizes: Sequence[int], fpr: float, p_values: Values
) -> CalibrationTable:
    binding = {"method": "verdict", "version": versions.VERDICT}
    return _create_table(binding, fpr, models, sizes, p_values)


def create_method_table(scorer: Scorer, fpr: float, scores: Values) -> CalibrationTable:
    return _create_table(_create_binding(scorer), fpr, scorer.autoencoders, scorer.sizes, scores)


def _create_binding(scorer: Scorer) -> dict[str, Any]:
    uses_lowpass = any(view.filters for view in scorer.views.values())
    return {
        "method": scorer.name,
        "lowpass": str(scorer.lowpass) if uses_lowpass else None,
        "distance": scorer.distance.label,
        "distance_weights": scorer.distance.weights_hash,
    }


class NullDistribution:
    """The scores of real images under the ensemble's autoencoders at `autoencoder_indices`."""

    def __init__(self, autoencoder_indices: list[int], scores: Values) -> None:
        self.autoencoder_indices = autoencoder_indices  # one for each column of `scores`
        # Each autoencoder's scores have their own scale. Quartiles are robust to outliers.
        lower_quartile, self._median, upper_quartile = np.quantile(
            scores, [0.25, 0.5, 0.75], axis=0
        )
        self._interquartile_range = np.maximum(upper_quartile - lower_quartile, 1e-9)
        self._sorted_minimums = np.sort(self._standardize_scores(scores).min(1))

    def compute_p_value(self, scores: Values) -> tuple[float, int]:
        """Return one image's conformal p-value and the index of its lowest-scoring autoencoder."""
        standardized = self._standardize_scores(scores[self.autoencoder_indices])
        rank = int(np.searchsorted(self._sorted_minimums, standardized.min(), side="right"))
        p_value = (rank + 1) / (len(self._sorted_minimums) + 1)
        return p_value, self.autoencoder_indices[standardized.argmin()]

    def _standardize_scores(self, scores: Values) -> Values:
        return np.asarray((scores - self._median) / self._interquartile_range)


@dataclass(frozen=True)
class Calibration:
    """The p-values and scores of a set of real images, as `Engine.calibrate` returns them."""

    tables: list[CalibrationTable]

    @property
    def fpr(self) -> float:
        """The false positive rate that the calibration was created for."""
        return min(table.fpr for table in self.tables)

    @property
    def photographs(self) -> int:
        """The number of real images."""
        return self.tables[0].photographs

    def get_p_values(self, autoencoder: Model) -> Values | None:
        """Return the real images' sorted p-values, or None if no table has `autoencoder`."""
        for table in self.tables:
            if (column := table.get_column(autoencoder)) is None:
                continue
            if table.binding["method"] == "verdict":
                return np.sort(column)
            if table.binding["method"] == "symmetry":
                return np.sort(migrations.convert_v1_symmetry_scores(column))
        return None

    def get_null_distribution(self, scorer: Scorer) -> NullDistribution | None:
        """Return the null distribution of `scorer`, or None if no table has its scores.

        The distribution includes only the autoencoders that the table has.
        """
        for table in self.tables:
            if table.binding == _create_binding(scorer) and scorer.name != "symmetry":
                candidates = map(table.get_column, scorer.autoencoders, scorer.sizes)
                columns = {
                    index: column for index, column in enumerate(candidates) if column is not None
                }
                if columns:
                    return NullDistribution(list(columns), np.array(list(columns.values())).T)
        return None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the calibration as JSON, atomically.

        Args:
            path: The output file. An existing file is replaced.

        Raises:
            OSError: The file cannot be written.
        """
        document = {"format": FORMAT_VERSION, "tables": [asdict(table) for table in self.tables]}
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_text(json.dumps(document))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        """Read a calibration file.

        Args:
            path: A file that `save` or `hfi calibrate` wrote.

        Returns:
            The calibration.

        Raises:
            OSError: The file cannot be read.
            ValueError: The file is malformed, or requires a newer hfi-engine.
        """
        content = Path(path).read_bytes()
        try:
            document = json.loads(content)
            if document["format"] != FORMAT_VERSION:
                raise ValueError(
                    f"format {document['format']!r} requires a newer hfi-engine; "
                    f"expected {FORMAT_VERSION}"
                )
            tables = [CalibrationTable(**table) for table in document["tables"]]
            if not tables:
                raise ValueError("tables is empty; expected at least one table")
            version = max(migrations.get_table_version(table.binding) for table in tables)
            if version > versions.VERDICT:
                raise ValueError(
                    f"verdict version {version} requires a newer hfi-engine; "
                    f"expected at most {versions.VERDICT}"
                )
        except (KeyError, TypeError, ValueError) as error:
            cause = f"missing key {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{os.fspath(path)} is not a valid calibration: {cause}") from None
        return cls(tables)


def calibrate_p_value(p_value: float, real_p_values: Values | None) -> float:
    """Return the larger of `p_value` and its interpolated rank among the sorted `real_p_values`."""
    if real_p_values is None:
        return p_value
    rank, count = bisect_right(real_p_values, p_value), len(real_p_values)
    lower = real_p_values[rank - 1] if rank else 0
    upper = real_p_values[rank] if rank < count else 1
    fraction = (p_value - lower) / (upper - lower) if p_value < 1 else 1
    return max(p_value, float(rank + fraction) / (count + 1))
