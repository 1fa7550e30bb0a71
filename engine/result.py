"""The result types: `Row` for one image, and `Result` for a batch."""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import NDArray

Verdict = Literal["generated", "not_detected", "inconclusive"]
Certainty = Literal["stated", "possible", "suspected"]


@dataclass(frozen=True)
class Row:
    """One image's result, and the schema of every output. A missing number is NaN."""

    score: float = math.nan  # the minimum over the autoencoders; real images score higher
    ae: str | None = None  # the autoencoder that gave it
    verdict: Verdict | None = "inconclusive"  # None for an error
    family: str | None = None  # for a generated image, the autoencoder with the strongest evidence
    p_value: float = math.nan  # the probability of evidence at least as strong in a real image
    reason: str | None = None  # for the verdict, in plain words
    error: str | None = None
    declared: str | None = None  # the tool that generated the image, according to its metadata
    # For each autoencoder: `score`, each view's distance; with a verdict `symmetry`, `p_value`.
    per_ae: dict[str, dict[str, float]] = field(default_factory=dict)
    declared_certainty: Certainty | None = None  # of `declared`
    edited_with: str | None = None  # the generative tool that edited it, according to its metadata
    frame_index: int = 0  # the frame that `verdict` and `p_value` are based on
    frame_count: int = 1  # 0 for an error
    skipped_frame_count: int = 0  # frames that were neither tested nor duplicates of a tested one

    @classmethod
    def from_error(cls, error: str) -> "Row":
        """The row of an item that cannot be scored."""
        return cls(verdict=None, error=error, frame_count=0)

    def record(self) -> dict[str, Any]:
        """Convert the row to JSON types.

        Returns:
            The fields by name, with None for a NaN `score` or `p_value`.
        """
        return {
            name: None if isinstance(value, float) and math.isnan(value) else value
            for name, value in vars(self).items()
        }


def describe_declaration(
    declared: str | None, declared_certainty: Certainty | None, edited_with: str | None
) -> str | None:
    """The metadata fields of a `Row` as a `reason`, or None if they are empty."""
    claims = []
    if declared:
        is_stated = declared_certainty in (None, "stated")
        claims.append(declared if is_stated else f"{declared_certainty} use of {declared}")
    if edited_with:
        claims.append(f"an edit with {edited_with}")
    return f"its metadata declares {' and '.join(claims)}" if claims else None


COLUMNS = tuple(f.name for f in fields(Row) if f.name != "per_ae")  # the scalar fields
NUMERIC_DTYPES: dict[str, type[np.number]] = {  # the other columns are text
    "score": np.float32,
    "p_value": np.float64,
    **dict.fromkeys(("frame_index", "frame_count", "skipped_frame_count"), np.int32),
}


class TextColumn(list[Any]):
    """A list that compares with a string elementwise, as a NumPy array does."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([item == other for item in self], bool)
        return list(self) == other

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else list(self) != other


@dataclass(frozen=True, eq=False)
class Result:
    """A batch's rows as columns, in input order. Iterating gives `Row`s."""

    score: NDArray[np.float32]
    ae: list[str | None]
    verdict: list[Verdict | None]
    family: list[str | None]
    p_value: NDArray[np.float64]
    reason: list[str | None]
    error: list[str | None]
    declared: list[str | None]
    declared_certainty: list[Certainty | None]
    edited_with: list[str | None]
    frame_index: NDArray[np.int32]
    frame_count: NDArray[np.int32]
    skipped_frame_count: NDArray[np.int32]
    per_ae: dict[str, dict[str, NDArray[np.float32]]]
    _rows: Sequence[Row] = field(repr=False)

    @classmethod
    def from_rows(
        cls, rows: Sequence[Row], labels: Sequence[str], per_ae_keys: Sequence[str]
    ) -> "Result":
        """Transpose `rows`. `per_ae` gets each of `per_ae_keys` for each of `labels`."""
        columns: dict[str, Any] = {}
        for name in COLUMNS:
            values = [getattr(row, name) for row in rows]
            columns[name] = (
                np.array(values, NUMERIC_DTYPES[name])
                if name in NUMERIC_DTYPES
                else TextColumn(values)
            )
        per_ae = {
            label: {
                key: np.array(
                    [math.nan if row.error else row.per_ae[label][key] for row in rows], np.float32
                )
                for key in per_ae_keys
            }
            for label in labels
        }
        return cls(**columns, per_ae=per_ae, _rows=rows)

    @property
    def generated(self) -> NDArray[np.bool_]:
        """A mask of the images whose verdict is `generated`."""
        return np.array([verdict == "generated" for verdict in self.verdict], bool)

    def to_records(self) -> list[dict[str, Any]]:
        """Convert the result to JSON types.

        Returns:
            Each row's `record()`, in order.
        """
        return [row.record() for row in self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int | np.integer) -> Row: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> "Result": ...

    def __getitem__(self, index: Any) -> "Row | Result":
        """An integer selects a `Row`. A slice, a mask or an array of indices selects a `Result`."""
        if isinstance(index, slice):
            rows = self._rows[index]
        elif (selector := np.asarray(index)).ndim == 0:
            return self._rows[operator.index(index)]
        elif selector.ndim == 1 and (selector.dtype.kind in "biu" or not selector.size):
            indices = np.arange(len(self))[selector] if selector.size else selector
            rows = [self._rows[row_index] for row_index in indices]
        else:
            raise TypeError(
                "index must be a one-dimensional array of booleans or integers; "
                f"got dtype={selector.dtype}, shape={selector.shape}"
            )
        per_ae_keys = next(iter(self.per_ae.values()), {})
        return self.from_rows(rows, list(self.per_ae), list(per_ae_keys))

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)
