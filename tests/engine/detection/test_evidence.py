from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfi.detection.evidence import MAX_TILE_COUNT, Evidence, apply_sidak_correction, compute_p_value
from hfi.detection.hypotheses import SMALL_EFFECT_SIZE
from hfi.detection.hypotheses.frame import Hypothesis, Tile
from hfi.detection.tiles import Tiling, count_independent_tiles
from hfi.models.registry import REGISTRY

TILING = Tiling(8)
DEFAULT_LOG_RATIO_STD = REGISTRY["flux"].log_ratio_std
# The first pixel of each view holds the index of its tile and of the view.
PIXELS = np.zeros((MAX_TILE_COUNT, 131, 131, 3), np.uint8)
PIXELS[..., 0] = np.arange(MAX_TILE_COUNT)[:, None, None]
PIXELS[:, 3, 3, 1], PIXELS[:, 127, 127, 1] = 1, 2


def run_sequential_test(ratios, prior_std=0.035, step=128, distance=0.05):
    """`ratios` is (tiles, 2): each tile's log ratio against the moved and the turned view."""
    tiles = [Tile((step * i, 0, step * i + 128, 128), PIXELS[i]) for i in range(len(ratios))]
    evidence = Evidence(Hypothesis(0, (), tiles, SMALL_EFFECT_SIZE, None, (0, 0)), prior_std)
    # (tiles, views): the distance of the unchanged, the moved and the turned view.
    distances = distance * np.exp(-np.c_[np.zeros(len(ratios)), ratios])
    procedure, response = evidence.measure_tiles(None, TILING), None
    with suppress(StopIteration):
        while True:
            (request,) = procedure.send(response)
            response = [np.array([distances[*crop[0, 0, :2]] for crop in request.crops])]
    return evidence


def sample_null_ratios(rng, actual_std):
    shared = rng.normal(0, actual_std * 0.4**0.5, (MAX_TILE_COUNT, 1))
    return shared + rng.normal(0, actual_std * 0.6**0.5, (MAX_TILE_COUNT, 2))


@pytest.mark.parametrize(
    ("actual_std", "prior_std"), [(0.035, 0.035), (0.05, 0.035), (0.1, DEFAULT_LOG_RATIO_STD)]
)
def test_null_p_values_are_conservative(actual_std, prior_std):
    rng = np.random.default_rng(0)
    p = np.array(
        [
            run_sequential_test(sample_null_ratios(rng, actual_std), prior_std).p_value
            for _ in range(3000)
        ]
    )
    for rate in (0.001, 0.01, 0.05):
        assert (p <= rate).mean() <= rate


def test_null_p_values_are_conservative_in_the_tail_on_smooth_tiles():
    """Real tiles with a distance under 0.005 have a noise of 0.05. Most rejections need few."""
    rng = np.random.default_rng(0)
    samples = [sample_null_ratios(rng, 0.05) for _ in range(30_000)]
    # The other samples stop for futility or have a large p-value, so skipping them saves time.
    samples = [x for x in samples if (x.cumsum(0).max(1) / np.arange(1, 21) ** 0.5).min() < -0.08]
    smooth, detailed = (
        sum(run_sequential_test(x, distance=distance).p_value <= 0.001 for x in samples)
        for distance in (0.003, 0.05)
    )
    assert smooth <= 30 < detailed


def test_one_strong_tile_continues_the_test():
    ratios = [(-0.2, -0.2), (0.02, 0.02)] + [(-0.1, -0.1)] * 18
    assert run_sequential_test(ratios).p_value < 1e-6


def test_measure_tiles_stops_early_on_null_and_detects_small_effect():
    rng = np.random.default_rng(0)
    assert (
        np.mean([len(run_sequential_test(sample_null_ratios(rng, 0.035)).x) for _ in range(200)])
        < 3
    )
    detections = [
        run_sequential_test(sample_null_ratios(rng, 0.035) - 0.07).p_value < 1e-4
        for _ in range(100)
    ]
    assert sum(detections) > 75


@pytest.mark.parametrize(
    "ratios",
    [
        [(-2, -2.3)] + [(0, 0)] * 19,
        [(0, -0.3)] * 20,
        [(-0.3, 0)] * 20,
        [(-0.03, -0.03)] * 20,
        [(-0.2, 0.06), (0.06, -0.2)] * 10,
    ],
    ids=["one outlier tile", "text", "jpeg blocks", "small constant bias", "noisy image"],
)
def test_evidence_does_not_reject_null_on_known_confounds(ratios):
    assert run_sequential_test(ratios).p_value > 0.001


def test_measure_tiles_skips_single_or_overlapping_tiles():
    assert run_sequential_test([(-1, -1)]).x == run_sequential_test([(-1, -1)] * 3, step=16).x == []
    assert count_independent_tiles([(0, 0, 8, 8), (8, 0, 16, 8)]) == 2


@given(st.floats(-0.25, 0.2), st.floats(0.001, 0.05), st.integers(2, 20))
def test_p_value_falls_with_effect_size_and_rises_with_test_count(ratio, step, tile_count):
    p = compute_p_value(ratio, tile_count, 0.035)
    assert (
        0
        < compute_p_value(ratio - step, tile_count, 0.035)
        <= p
        <= apply_sidak_correction(p, 3) + 1e-15
        <= 1 + 1e-15
    )
