import os
import shutil
from pathlib import Path

if "PYTEST_XDIST_WORKER" in os.environ:  # one core for each worker; torch reads this at import
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

from hypothesis import settings

from hfi import Engine
from hfi.backends import gpu_diagnosis
from hfi.common.artifact_store import ArtifactStore
from hfi.models import storage
from hfi.models.perceptual import DISTANCES
from hfi.models.seeded import create_seeded_vgg, save_seeded_autoencoder
from tests.support.models import TINY_ARCHITECTURE

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_model_paths(tmp_path_factory):
    """Two tiny autoencoders with seeded weights, as diffusers directories."""
    root = tmp_path_factory.mktemp("models")
    return [
        str(save_seeded_autoencoder(TINY_ARCHITECTURE, root / name, seed))
        for seed, name in enumerate("ab")
    ]


@pytest.fixture(scope="session")
def artifacts(tmp_path_factory) -> Path:
    """An artifact directory whose VGG is seeded, so that nothing is downloaded."""
    store, vgg = ArtifactStore(tmp_path_factory.mktemp("artifacts")), create_seeded_vgg()
    for name in DISTANCES:
        storage.load_distance(store, name, lambda: vgg)
    return store.path


@pytest.fixture(scope="session")
def make_engine(tiny_model_paths, artifacts):
    def create_engine(**options):
        defaults = {"ae": tiny_model_paths[0], "size": 64, "device": "cpu", "verdict": False}
        return Engine(**defaults | {"artifacts": artifacts} | options)

    return create_engine


@pytest.fixture(scope="session")
def engine(make_engine):
    return make_engine()


@pytest.fixture(scope="session")
def engine_flags(tiny_model_paths, artifacts):
    """The command-line form of `engine`."""
    return [
        "--ae",
        tiny_model_paths[0],
        "--size",
        "64",
        "--device",
        "cpu",
        "--artifacts",
        str(artifacts),
    ]


@pytest.fixture(scope="session")
def real_artifacts(tmp_path_factory):
    return tmp_path_factory.mktemp("real-artifacts")


@pytest.fixture
def page():
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("a browser test: it needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_page()
        browser.close()


@pytest.fixture
def simulate_unusable_gpu(tmp_path, monkeypatch):
    def simulate(answer, cuda="13.0", extra=True):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(gpu_diagnosis, "has_gpu_extra", lambda: extra)

    return simulate
