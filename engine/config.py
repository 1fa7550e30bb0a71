"""The options and defaults that `Engine` and the commands share. It imports quickly."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real

from hfi.common.errors import require_one_of
from hfi.models.registry import DEFAULT_ENSEMBLE, ModelReference, ModelSource, resolve_sources

DEFAULT_FPR = 0.001
DETECTION_FPR = 0.05  # at which `hfi eval` reports a score's detection rate
MAX_PIXELS = 210_000_000  # enough for a 200-megapixel phone camera
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Config:
    """The options that `Engine` documents. They are validated here, before any work is done."""

    ae: ModelReference | Iterable[ModelReference] = DEFAULT_ENSEMBLE
    method: str = "hfi"
    size: int | None = None
    distance: str = "lpips2"
    lowpass: str = "gaussian"
    backend: str = "auto"
    device: str = "auto"
    precision: str = "auto"
    verdict: bool = True
    fpr: float | None = None
    search: bool = False
    calibration: PathLike | None = None
    artifacts: PathLike | None = None
    cache: PathLike | None = None
    max_pixels: int = MAX_PIXELS

    def __post_init__(self) -> None:
        from hfi.kernels.filters import Lowpass
        from hfi.methods import METHODS
        from hfi.models.perceptual import DISTANCES

        require_one_of("method", self.method, METHODS)
        require_one_of("distance", self.distance, DISTANCES)
        Lowpass.parse_spec(self.lowpass)
        size, max_pixels = self.size, self.max_pixels
        if size is not None and not (isinstance(size, Integral) and size in range(64, 1025, 8)):
            raise ValueError(f"size must be a multiple of 8 from 64 to 1024; got {size!r}")
        if not (isinstance(max_pixels, Integral) and 0 < max_pixels <= MAX_PIXELS):
            raise ValueError(
                f"max_pixels must be an integer in [1, {MAX_PIXELS}]; got {max_pixels!r}"
            )
        if self.fpr is not None:
            validate_fpr(self.fpr)
        if not self.verdict and (self.search or self.calibration is not None or self.fpr):
            raise ValueError(
                "search, fpr and calibration require verdict=True; got verdict=False with "
                f"search={self.search}, fpr={self.fpr}, calibration={self.calibration}"
            )
        assert self.sources  # resolving them validates the names

    @cached_property
    def sources(self) -> tuple[ModelSource, ...]:
        return resolve_sources(self.ae)


def validate_fpr(fpr: object) -> None:
    if not (isinstance(fpr, Real) and 0 < float(fpr) <= 0.5):
        raise ValueError(f"fpr must be above 0 and at most 0.5; got {fpr!r}")


def require_calibration_size(image_count: int, fpr: float, predicate: str) -> None:
    """`predicate` follows `image_count` in the error message, as in "11 were found"."""
    validate_fpr(fpr)
    if image_count < (min_count := compute_min_calibration_size(fpr)):
        raise ValueError(
            f"fpr={fpr:g} needs at least {min_count} photographs, and {image_count} {predicate}"
        )


def compute_min_calibration_size(fpr: float) -> int:
    """With n real images, the lowest possible empirical p-value is 1 / (n + 1)."""
    return math.ceil(round(1 / fpr, 9)) - 1
