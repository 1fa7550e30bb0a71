from dataclasses import replace

import pytest

from hfi.benchmarks.accuracy.conditions import Condition
from hfi.benchmarks.accuracy.sweep import Sweep
from hfi.benchmarks.accuracy.variants import list_variants
from hfi.config import Config
from tests.support.engines import get_executor
from tests.support.images import write_images
from tests.support.passes import count_autoencoder_passes


@pytest.fixture
def config(tiny_model_paths, artifacts, engine):
    """`engine` has prepared the weights, which takes an autoencoder pass."""
    return Config(tiny_model_paths[0], size=64, device="cpu", verdict=False, artifacts=artifacts)


def score_files(config, variants, files, cache, condition=None):
    sweep = Sweep(config, variants, cache)
    with sweep.engine:
        return list(sweep.score_files(list(map(str, files)), condition or Condition()))


def assert_rows_match(actual, expected):
    assert (actual.verdict, actual.reason, actual.ae) == (
        expected.verdict,
        expected.reason,
        expected.ae,
    )
    for label, values in expected.per_ae.items():
        assert actual.per_ae[label] == pytest.approx(values, abs=1e-6)


@pytest.mark.parametrize(
    ("methods", "distances", "lowpasses", "expected_pass_count"),
    [
        ("hfi aeroblade", "lpips1 lpips2", "gaussian", 2),
        ("aeroblade hfi", "lpips1 lpips2", "gaussian gaussian:k=5 box", 4),
        ("hfi b-hfi aeroblade", "lpips1", "gaussian", 3),
    ],
)
def test_each_view_passes_through_the_autoencoder_once(
    methods, distances, lowpasses, expected_pass_count, config, tmp_path, monkeypatch
):
    variants = list_variants(methods.split(), distances.split(), lowpasses.split())
    counts = count_autoencoder_passes(monkeypatch)
    (rows,) = score_files(config, variants, write_images(tmp_path, 1), tmp_path / "cache")
    assert list(rows) == variants
    assert counts == {"encoder": expected_pass_count, "decoder": expected_pass_count}


def test_later_run_computes_only_missing_passes(config, tmp_path, monkeypatch):
    files, counts = write_images(tmp_path, 1), count_autoencoder_passes(monkeypatch)
    for distances, lowpasses, expected_pass_count in [
        ("lpips1", "box", 2),
        ("lpips1 lpips2", "box", 2),
        ("lpips2 lpips1", "box median", 1),
        ("lpips2 lpips1", "median box", 0),
    ]:
        counts.clear()
        variants = list_variants(["hfi"], distances.split(), lowpasses.split())
        (rows,) = score_files(config, variants, files, tmp_path / "cache")
        assert counts["decoder"] == expected_pass_count
    (expected_rows,) = score_files(config, variants, files, tmp_path / "empty-cache")
    for variant in variants:
        assert_rows_match(rows[variant], expected_rows[variant])


@pytest.mark.slow
def test_rows_match_one_engine_for_each_variant(config, tiny_model_paths, make_engine, tmp_path):
    files = write_images(tmp_path, 2, side=80)
    variants = list_variants(["hfi", "symmetry"], ["lpips2", "dists", "lpips1"], ["box", "dct"])
    results = score_files(replace(config, ae=tiny_model_paths), variants, files, tmp_path / "cache")
    for variant in variants:
        with make_engine(ae=tiny_model_paths, **variant.get_engine_options()) as engine:
            for rows, expected in zip(results, engine.score(files), strict=True):
                assert_rows_match(rows[variant], expected)


@pytest.mark.slow
def test_verdict_passes_are_shared_and_match_the_engine(config, make_engine, tmp_path, monkeypatch):
    (file,), condition = write_images(tmp_path, 1, side=192), Condition("border", 8)
    variants = list_variants(["aeroblade"], ["lpips1", "lpips2"], ["gaussian"])
    counts = count_autoencoder_passes(monkeypatch)
    with make_engine(method="aeroblade", verdict=True, cache=tmp_path / "engine-cache") as engine:
        (expected,) = engine.score(condition.transform_image(str(file)))
    expected_pass_count = counts.pop("decoder")
    config = replace(config, verdict=True)
    (rows,) = score_files(config, variants, [file], tmp_path / "cache", condition)
    assert counts["decoder"] == expected_pass_count > 1
    assert_rows_match(rows[variants[1]], expected)
    assert rows[variants[0]].p_value == pytest.approx(expected.p_value)


@pytest.mark.slow
def test_job_with_extra_distances_passes_self_check(config, tmp_path):
    sweep = Sweep(config, list_variants(["hfi"], ["lpips1", "lpips2"], ["box"]), tmp_path / "cache")
    with sweep.engine as engine:
        (job,) = sweep._shared_jobs
        assert len(job.distances) == 2
        assert get_executor(engine).run_self_check(job) < 1e-5
