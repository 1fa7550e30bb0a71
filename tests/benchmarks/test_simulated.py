"""The simulated backend's model. No test here asserts a speed."""

import numpy as np
import pytest
import torch

from hfi.benchmarks.simulated import SimulatedBackend
from hfi.common.artifact_store import ArtifactStore
from hfi.kernels.filters import View
from hfi.models import storage
from hfi.models.registry import resolve_sources
from hfi.runtime.pipeline import Job, Pipeline


@pytest.fixture(scope="module")
def create_job(tiny_model_paths, artifacts):
    store = ArtifactStore(artifacts)
    autoencoders = tuple(
        storage.load_autoencoder(store, s) for s in resolve_sources(tiny_model_paths)
    )
    views = View(), View(is_rotated=True)
    return lambda size, distance="lpips2": Job(
        size, views, autoencoders, storage.load_distance(store, distance)
    )


def create_crops(count, size):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, size, size, 3), generator=generator, dtype=torch.uint8)


@pytest.mark.parametrize("distance", ["lpips2", "dists"])
def test_distances_are_independent_of_batch_and_have_real_spread(create_job, distance):
    pipeline, crops = (
        Pipeline(SimulatedBackend(0, 48), create_job(64, distance)),
        create_crops(500, 64),
    )
    distances = pipeline(crops)
    assert distances.shape == (500, 2, 2)
    assert torch.equal(pipeline(crops[7:10]), distances[7:10])
    log_ratios = np.log(distances.flatten(1).numpy() / 0.03)
    assert log_ratios.mean(0) == pytest.approx(0, abs=0.004)
    assert log_ratios.std(0) == pytest.approx(0.028, rel=0.1)
    assert np.corrcoef(log_ratios.T) == pytest.approx(np.eye(4), abs=0.15)


def test_busy_seconds_count_pixels_passes_and_calls(create_job):
    backend = SimulatedBackend(slowdown=0.5, max_batch_size=4)
    Pipeline(backend, create_job(64))(create_crops(3, 64))
    assert backend.busy_seconds == pytest.approx(0.5 * (1e-3 + 12 * 0.47e-3 / 4))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "expected"), [(128, 192), (512, 16)])
def test_batch_sizes_are_those_of_a_gpu(create_job, size, expected):
    assert Pipeline(SimulatedBackend(), create_job(size)).max_batch_size == expected
