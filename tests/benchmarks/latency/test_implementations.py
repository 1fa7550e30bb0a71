import pytest
import torch

from hfi.benchmarks.latency import implementations
from hfi.benchmarks.latency.case import BenchmarkCase
from hfi.benchmarks.latency.diffusers_baselines import run_latent_tracer
from hfi.models.probes import create_probe_images
from hfi.models.seeded import create_seeded_autoencoder
from tests.support.images import convert_to_unit_tensor, create_image
from tests.support.models import TINY_ARCHITECTURE


@pytest.mark.slow
def test_peer_scores_match_engine(engine, tiny_model_paths, artifacts, tmp_path):
    case = BenchmarkCase(
        tiny_model_paths[0], 64, "lpips2", "gaussian", "cpu", "fp32", True, str(artifacts), tmp_path
    )
    pixels = create_probe_images(64, 2).numpy()
    peers = [
        implementation
        for implementation in implementations.list_implementations(case)
        if implementation.kind == "peer" and "compiled" not in implementation.name
    ]
    assert len(peers) >= 2
    for peer in peers:
        # OpenVINO defaults to BF16 where the CPU supports it. The benchmark allows it 2e-4.
        tolerance = 2e-4 if "its default" in peer.name else 1e-5
        expected = engine.score(pixels).score
        assert peer.create_scorer(case)(pixels) == pytest.approx(expected, abs=tolerance), peer.name


def test_latent_tracer_reduces_loss():
    model, x = create_seeded_autoencoder(TINY_ARCHITECTURE), convert_to_unit_tensor(create_image())
    with torch.no_grad():
        assert run_latent_tracer(model, x, 8) < run_latent_tracer(model, x, 1)
