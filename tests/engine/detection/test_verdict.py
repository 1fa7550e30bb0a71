"""The verdict with seeded weights. `test_real_weights.py` tests it with trained weights."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from hfi.benchmarks.simulated import SimulatedBackend
from hfi.detection.evidence import Evidence
from hfi.models.seeded import save_seeded_autoencoder
from tests.support.engines import block_network_calls, count_computed_crops, count_queued_crops
from tests.support.images import create_image
from tests.support.models import TINY_ARCHITECTURE
from tests.support.processes import wait_until


@pytest.mark.slow
def test_evidence_is_independent_of_ensemble_and_method(make_engine, tiny_model_paths):
    image = create_image(256)
    ensemble_row = make_engine(ae=tiny_model_paths, verdict=True).score(image)[0]
    assert ensemble_row.verdict == "not_detected"
    for ae in tiny_model_paths:
        single_row = make_engine(ae=ae, method="symmetry", size=None, verdict=True).score(image)[0]
        assert single_row.p_value == pytest.approx(ensemble_row.per_ae[ae]["p_value"], rel=1e-4)
        assert single_row.score == pytest.approx(ensemble_row.per_ae[ae]["symmetry"], abs=1e-5)


def test_verdict_batches_tiles_across_images(make_engine):
    single_engine, engine = (
        make_engine(verdict=True, backend=[SimulatedBackend(slowdown=0)]) for _ in range(2)
    )
    single_engine.score(create_image(256))
    with ThreadPoolExecutor(1) as pool, block_network_calls(engine):
        pool.submit(engine.score, [create_image(256)] * 4)
        wait_until(lambda: count_queued_crops(engine) >= 4 * 2)
    single_counts, counts = (e.get_stats().batch_size_counts for e in (single_engine, engine))
    assert count_computed_crops(engine) == 4 * count_computed_crops(single_engine)
    assert sum(counts.values()) < 4 * sum(single_counts.values())


def test_verdict_follows_fpr_and_gives_inconclusive_reasons(make_engine, monkeypatch):
    engine = make_engine(verdict=True)
    monkeypatch.setattr("hfi.detection.evidence.compute_p_value", lambda *_: 0.001)
    monkeypatch.setattr("hfi.detection.evidence._MIN_UNDERPOWERED_P_VALUE", 0)
    assert engine.fpr == 0.001
    assert engine.score(create_image(256)).verdict == ["not_detected"]  # the weights sum to 2.4
    assert make_engine(verdict=True, fpr=0.003).score(create_image(256)).generated.all()
    small, blank = engine.score([create_image(191), np.zeros((300, 300), np.uint8)])
    assert (small.verdict, small.reason[:9], math.isnan(small.p_value)) == (
        "inconclusive",
        "too small",
        True,
    )
    assert "flat colour" in blank.reason


@pytest.mark.parametrize(
    ("fpr", "frame_count", "p_value", "is_settled"),
    [(1e-3, 1, 1e-4, True), (1e-3, 8, 1e-4, False), (1e-4, 1, 1e-4, False), (0.1, 1, 1e-3, False)],
)
def test_testing_stops_once_verdict_is_settled(make_engine, fpr, frame_count, p_value, is_settled):
    engine = make_engine(verdict=True, fpr=fpr)
    state = engine.preprocess(create_image(256)).test_state
    assert 1 < sum(hypothesis.weight for hypothesis in state.hypotheses) < 10
    state.evidence.append(Evidence(state.hypotheses[0], 0.035, x=[0.01], p_value=p_value))
    requests = next(engine._detector.rule.test_hypotheses(state, frame_count), None)
    assert (requests is None) == is_settled


def test_search_leaves_most_of_fpr_to_default_hypotheses(make_engine):
    def compute_p_values(**options):
        """Return the image's p-value with each hypothesis in turn at 1e-8."""
        state = make_engine(verdict=True, **options).preprocess(create_image(512)).test_state
        evidence = [Evidence(h, 0.035, x=[0.01], p_value=1e-8) for h in state.hypotheses]
        return np.array([replace(state, evidence=[e]).compute_p_value(0) for e in evidence])

    default, searched = compute_p_values(), compute_p_values(search=True)
    total_weight = default[0] / 1e-8
    assert 3 < total_weight <= 3.5  # the stored size, two common sizes and the rare sizes
    assert searched[:3] == pytest.approx([(total_weight + 0.25) * 1e-8] * 3)
    # The shares of fpr sum to 1, including the untested sizes' and the searched alignment's.
    assert (1e-8 / default).sum() == pytest.approx(1)
    assert (1e-8 / searched).sum() + 0.25 / (total_weight + 0.25) == pytest.approx(1)


@pytest.fixture(scope="module")
def grid_16_path(tmp_path_factory):
    overrides = {
        key: [*value, value[0]]
        for key, value in TINY_ARCHITECTURE.items()
        if isinstance(value, list)
    }
    directory = tmp_path_factory.mktemp("grid-16")
    return str(save_seeded_autoencoder(TINY_ARCHITECTURE | overrides, directory))


def test_reason_names_untested_autoencoders(make_engine, tiny_model_paths, grid_16_path):
    image = create_image(200)[:192]  # no original size fits the second autoencoder's tiles
    row = make_engine(ae=[tiny_model_paths[0], grid_16_path], verdict=True).score(image)[0]
    assert row.verdict == "not_detected"
    assert row.reason == f"not tested with {grid_16_path}: too small or too little detail"
    assert make_engine(verdict=True).score(image).reason == [None]


@pytest.mark.slow
def test_tiling_scales_with_autoencoder_grid(make_engine, grid_16_path):
    engine = make_engine(ae=grid_16_path, verdict=True)
    preprocessed = engine.preprocess(create_image(500))
    assert engine.score(preprocessed).verdict == ["not_detected"]
    left, top, right, _ = preprocessed.test_state.evidence[0].boxes[0]
    assert (left % 16, top % 16, right - left) == (0, 0, 256 + 7)


def test_preprocess_retains_only_tiles_of_large_image(make_engine):
    engine, image = make_engine(verdict=True), np.tile(create_image(700), (3, 3, 1))[:, :2000]
    preprocessed = engine.preprocess(image)
    assert preprocessed.image.pixels.numel() < 100_000
    assert all(hypothesis.frame is None for hypothesis in preprocessed.test_state.hypotheses)
    assert engine.score(preprocessed).p_value[0] == engine.explain(image, maps=False).row.p_value
