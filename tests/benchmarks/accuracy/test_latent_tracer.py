import pytest

from hfi.benchmarks.accuracy.conditions import Condition
from hfi.benchmarks.accuracy.latent_tracer import LatentTracer
from hfi.benchmarks.accuracy.variants import LATENT_TRACER
from hfi.benchmarks.latency import diffusers_baselines
from hfi.config import Config
from hfi.models.seeded import create_seeded_autoencoder
from tests.support.images import convert_to_unit_tensor, create_image, write_images
from tests.support.models import TINY_ARCHITECTURE


@pytest.mark.slow
def test_losses_are_cached_by_weights_pixels_and_step_count(
    tiny_model_paths, artifacts, tmp_path, monkeypatch
):
    config = Config(tiny_model_paths, size=64, device="cpu", artifacts=artifacts)
    files = [*map(str, write_images(tmp_path, 2)), str(tmp_path / "missing.png")]
    step_counts, run_latent_tracer = [], diffusers_baselines.run_latent_tracer

    def count_and_run(model, x, step_count):
        step_counts.append(step_count)
        return run_latent_tracer(model, x, step_count)

    monkeypatch.setattr(diffusers_baselines, "run_latent_tracer", count_and_run)
    for step_count in (2, 1, 2):
        results = LatentTracer(config, step_count, tmp_path).score_files(files, Condition())
        first_row, _, missing_row = (rows[LATENT_TRACER] for rows in results)
    assert step_counts == [2] * 4 + [1] * 4
    x = convert_to_unit_tensor(create_image())
    expected = [
        float(run_latent_tracer(create_seeded_autoencoder(TINY_ARCHITECTURE, seed), x, 2))
        for seed in range(2)
    ]
    assert [values["score"] for values in first_row.per_ae.values()] == pytest.approx(expected)
    assert first_row.score == pytest.approx(min(expected))
    assert missing_row.error
