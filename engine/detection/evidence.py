"""The sequential test of one hypothesis.

A decoder's artifacts have one orientation and one grid phase, so its autoencoder reconstructs a
tile of its own output better than the same tile shifted ("moved") or rotated ("turned"). Each tile
gives two log ratios,

    ln d(x) / d(x moved off the grid)   and   ln d(x) / d(x turned 180 degrees),

which are near 0 for a real image. Text lowers the second and JPEG blocks lower the first, so the
test statistic, the symmetry score, is the larger of the two means.

This code holds the GIL for every tile. It uses lists of floats, since a NumPy call on 20 values
costs more than the arithmetic.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from hfi.detection.hypotheses.frame import Hypothesis, Tile
from hfi.detection.tiles import Box, Pixels, Tiling, count_independent_tiles
from hfi.runtime.pipeline import Job
from hfi.runtime.procedures import Procedure, Request, send_request

# The interim analyses, each of which can stop the test: (tiles measured unchanged and moved, tiles
# also measured turned). Most tests stop at the first, which therefore omits the turned view.
INTERIM_TILE_COUNTS = ((1, 0), (1, 1), (2, 2), (3, 3), (5, 5), (8, 8), (13, 13), (20, 20))
MAX_TILE_COUNT = INTERIM_TILE_COUNTS[-1][0]
_MIN_INDEPENDENT_TILES = 1.5  # a single tile must never reject the null hypothesis
# A test stops for futility once its tiles' total shortfall from _MIN_DETECTABLE_EFFECT_SIZE
# reaches _FUTILITY_MARGIN - min_effect_size / 2.
_MIN_DETECTABLE_EFFECT_SIZE = 0.03  # a smaller one is not significant even with all tiles
_FUTILITY_MARGIN = 0.055

_MAX_ABS_LOG_RATIO = 0.25  # of one tile
_MAX_STRONGEST_TILE_GAP = 0.04  # to the second strongest, so that one tile cannot reject the null
_IMAGE_BIAS_STD = 0.01  # over real images, of the bias that all tiles of one image share
_RATIO_CORRELATION = 0.4  # between a tile's two ratios, which share d(x)
_PRIOR_TILE_COUNT = 4  # the weight of `prior_std`, in tiles
_MIN_LOG_RATIO_STD = 0.03
# Below this distance, a tile's noise grows with the inverse cube root, up to a limit.
_NOISY_TILE_DISTANCE, _MAX_NOISE_FACTOR = 0.012, 1.5
_MAX_OUTLIER_SIGMAS = 3.5  # a single outlier is clipped to this multiple of `prior_std`
_BIASED_IMAGE_FRACTION = 0.05  # of real images, assumed to have one ratio lowered by their content
# The p-value is the minimum over six analyses. They share tiles, so they count as fewer tests.
_EFFECTIVE_ANALYSIS_COUNT = 4
_MIN_UNDERPOWERED_P_VALUE = 0.25  # with fewer than _MIN_INDEPENDENT_TILES


@dataclass(eq=False)
class Evidence:
    """The distances measured so far for one hypothesis, and their p-value."""

    hypothesis: Hypothesis
    prior_std: float  # the autoencoder's `log_ratio_std`, from the registry
    boxes: list[Box] = field(default_factory=list)
    # Each view's distance, by tile. `turned` is empty, or as long as the others.
    x: list[float] = field(default_factory=list)
    moved: list[float] = field(default_factory=list)
    turned: list[float] = field(default_factory=list)
    p_value: float = 1.0

    def compute_log_ratios(self) -> NDArray[np.float64]:
        return np.array(self._list_log_ratios())

    def _list_log_ratios(self) -> list[list[float]]:
        """Return each tile's log ratio against the moved view and, if measured, the turned view."""
        return [
            [math.log(x) - math.log(other) for x, other in zip(self.x, view, strict=True)]
            for view in (self.moved, self.turned)
            if view
        ]

    def compute_symmetry_score(self) -> float:
        """Return the larger of the mean log ratios. At least one tile must be measured."""
        return max(map(sum, self._list_log_ratios())) / len(self.x)

    def is_finite(self) -> bool:
        return math.isfinite(sum(self.x + self.moved + self.turned))

    def measure_tiles(self, job: Job, tiling: Tiling) -> Procedure[None]:
        """Measure tiles until the test stops for futility or the tiles are exhausted."""
        tile_iterator = iter(self.hypothesis.tiles)
        tiles = _take_min_independent_tiles(tile_iterator)
        for tile_count, turned_count in INTERIM_TILE_COUNTS if tiles else ():
            tiles += islice(tile_iterator, max(tile_count - len(tiles), 0))
            new_tiles = tiles[len(self.x) : tile_count]
            views = [crop_views(tile, tiling) for tile in tiles[:tile_count]]
            crops = [x for x, _, _ in views[len(self.x) :]]
            crops += [moved for _, moved, _ in views[len(self.x) :]]
            crops += [turned for _, _, turned in views[len(self.turned) : turned_count]]
            if not crops:
                return
            distances = (yield from send_request(Request(job, crops))).ravel().tolist()
            self.boxes += [tile.box for tile in new_tiles]
            self.x += distances[: len(new_tiles)]
            self.moved += distances[len(new_tiles) : 2 * len(new_tiles)]
            self.turned += distances[2 * len(new_tiles) :]
            if not self.is_finite() or not self._update_p_value():
                return

    def _update_p_value(self) -> bool:
        """Run one interim analysis, and return whether the test continues."""
        ratios, independent_count = self._list_log_ratios(), count_independent_tiles(self.boxes)
        symmetry_score = max(map(_compute_clipped_mean, ratios))
        interim_p_value = compute_p_value(
            symmetry_score, independent_count, self._estimate_log_ratio_std(ratios)
        )
        if independent_count < _MIN_INDEPENDENT_TILES:
            interim_p_value = (
                _MIN_UNDERPOWERED_P_VALUE + (1 - _MIN_UNDERPOWERED_P_VALUE) * interim_p_value
            )
        self.p_value = min(self.p_value, interim_p_value)
        # Unclipped: one strong tile cannot reject the null, but it justifies measuring more.
        shortfall = max(map(sum, ratios)) + len(self.x) * _MIN_DETECTABLE_EFFECT_SIZE
        return shortfall < _FUTILITY_MARGIN - self.hypothesis.min_effect_size / 2

    def _estimate_log_ratio_std(self, ratios: list[list[float]]) -> float:
        """Estimate the standard deviation of one tile's log ratio from `prior_std` and `ratios`.

        Neither the moved nor the turned view aligns with the artifacts, so they differ by noise.
        """
        noise_factors = list(map(_compute_noise_factor, self.moved))
        prior_std = self.prior_std * math.hypot(*noise_factors) / math.sqrt(len(noise_factors))
        differences = sorted(map(abs, map(operator.sub, *ratios))) if self.turned else []
        if len(differences) > 1:  # clip one outlier; two indicate a noisy image
            differences[-1] = min(
                differences[-1], max(differences[-2], _MAX_OUTLIER_SIGMAS * prior_std)
            )
        sum_of_squares = math.sumprod(differences, differences) / (2 - 2 * _RATIO_CORRELATION)
        sum_of_squares += _PRIOR_TILE_COUNT * prior_std**2
        variance = sum_of_squares / (_PRIOR_TILE_COUNT + len(differences))
        return max(math.sqrt(variance), _MIN_LOG_RATIO_STD)


def crop_views(tile: Tile, tiling: Tiling) -> tuple[Pixels, Pixels, Pixels]:
    """Return the unchanged, the moved and the turned view."""
    size, shift = tiling.size, tiling.shift
    x = tile.pixels[:size, :size]
    return x, tile.pixels[shift:, shift:], x[::-1, ::-1]


def _compute_noise_factor(distance: float) -> float:
    """Return the noise of a tile's log ratios, relative to that of a detailed tile."""
    return min(max(math.cbrt(_NOISY_TILE_DISTANCE / distance), 1), _MAX_NOISE_FACTOR)


def _compute_clipped_mean(ratios: list[float]) -> float:
    clipped = sorted(min(max(ratio, -_MAX_ABS_LOG_RATIO), _MAX_ABS_LOG_RATIO) for ratio in ratios)
    if len(clipped) > 1:
        clipped[0] = max(clipped[0], clipped[1] - _MAX_STRONGEST_TILE_GAP)
    return sum(clipped) / len(clipped)


def compute_p_value(symmetry_score: float, tile_count: float, log_ratio_std: float) -> float:
    """Return the probability that a real image scores at most `symmetry_score`."""
    standard_error = math.sqrt(log_ratio_std**2 / tile_count + _IMAGE_BIAS_STD**2)
    single_tail = math.erfc(-symmetry_score / standard_error / math.sqrt(2)) / 2
    # An upper bound on the joint tail of two correlated normal variables.
    joint_tail = single_tail ** (2 / (1 + _RATIO_CORRELATION))
    return apply_sidak_correction(
        (1 - _BIASED_IMAGE_FRACTION) * joint_tail + _BIASED_IMAGE_FRACTION * single_tail,
        _EFFECTIVE_ANALYSIS_COUNT,
    )


def apply_sidak_correction(p_value: float, test_count: float) -> float:
    """Return the probability that the minimum of `test_count` p-values is at most `p_value`."""
    return -math.expm1(test_count * math.log1p(-p_value)) if p_value < 1 else 1.0


def _take_min_independent_tiles(tile_iterator: Iterator[Tile]) -> list[Tile]:
    """Return the shortest prefix with `_MIN_INDEPENDENT_TILES`, or [] if there is none."""
    tiles: list[Tile] = []
    for tile in islice(tile_iterator, MAX_TILE_COUNT):
        tiles.append(tile)
        if count_independent_tiles([tile.box for tile in tiles]) >= _MIN_INDEPENDENT_TILES:
            return tiles
    return []
