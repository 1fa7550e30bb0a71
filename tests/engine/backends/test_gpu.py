"""Seeded weights only, so that these run with no network."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions

import pytest
import torch

from hfi.backends.selection import select_backend
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import PRECISIONS
from hfi.models.probes import create_probe_images
from hfi.models.registry import REGISTRY
from hfi.models.seeded import save_seeded_autoencoder
from tests.support.models import TINY_ARCHITECTURE
from tests.support.processes import run_python

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["torch", "tensorrt", "onnxruntime"])
def backend(request):
    """Only a backend that is absent is skipped. One that is installed and broken fails."""
    package = "onnxruntime-gpu" if request.param == "onnxruntime" else request.param
    if not any(distributions(name=package)):
        pytest.skip(f"{package} is not installed")
    return select_backend(request.param, "cuda", "auto").backend


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_any_batch_agrees_with_the_cpu(make_engine, engine, backend, precision):
    images = create_probe_images(64, 101)
    expected = engine.score(images).score
    with make_engine(backend=backend, device="cuda", precision=precision) as gpu:
        for n in (1, 5, 101, 2):
            assert gpu.score(images[:n]).score == pytest.approx(
                expected[:n], abs=PRECISIONS[precision].tolerance
            )


@pytest.mark.parametrize("name", ["sd2", "kandinsky", "flux2"])
def test_full_architectures_pass_the_self_check(make_engine, backend, name, tmp_path):
    path = save_seeded_autoencoder(REGISTRY[name].architecture, tmp_path)
    with make_engine(ae=path, size=256, backend=backend, device="cuda") as gpu:
        assert max(gpu.self_check().values()) < 1e-3


def test_a_second_start_neither_tunes_nor_compiles(make_engine, artifacts, tmp_path):
    """It runs in new processes, from a moved artifact directory, with an empty Triton cache."""
    config = TINY_ARCHITECTURE | {"block_out_channels": [64, 128, 128, 128]}
    path, first = save_seeded_autoencoder(config, tmp_path / "model"), tmp_path / "first"
    shutil.copytree(artifacts, first, ignore=shutil.ignore_patterns("gpu"))
    code = """
import sys
from hfi import Engine
from hfi.models.probes import create_probe_images
engine = Engine(sys.argv[1], artifacts=sys.argv[2], size=64, backend="torch", verdict=False)
engine.warm_up()
print(engine.score(create_probe_images(64, 3)).score.tolist(), engine.profile(3)["algorithms"])
"""
    expected = run_python(code, path, first)
    second, triton_cache = first.rename(tmp_path / "second"), tmp_path / "triton"
    manifest = (second / "manifest.json").read_text()
    actual = run_python(
        code, path, second, env=os.environ | {"TRITON_CACHE_DIR": str(triton_cache)}
    )
    assert actual.partition("]")[2] == expected.partition("]")[2] != " {}\n"
    assert (second / "manifest.json").read_text() == manifest
    assert list(triton_cache.rglob("*.cubin")) == []


def test_score_accepts_host_and_device_arrays_from_many_threads(make_engine, engine, backend):
    images = create_probe_images(200, 8)
    expected = engine.score(images).score
    with make_engine(backend=backend, device="cuda", verdict=True) as gpu:

        def score_image(i):
            with torch.cuda.stream(torch.cuda.Stream()):
                return gpu.score([images[i].cuda() / 255, images[i].numpy()]).score

        with ThreadPoolExecutor(4) as pool:
            for i, scores in enumerate(pool.map(score_image, range(8))):
                assert scores == pytest.approx([expected[i]] * 2, abs=2e-4)
        assert gpu.explain(images[0]).reconstruction.shape == (64, 64, 3)


def test_two_workers_capture_and_score_concurrently(make_engine, engine, artifacts, backend):
    """With one GPU, both workers use it."""
    names, store = ["cuda:0", f"cuda:{torch.cuda.device_count() - 1}"], ArtifactStore(artifacts)
    backends = [select_backend(backend, name, "auto").create_backend(store) for name in names]
    images = create_probe_images(200, 48)
    expected = engine.score(images).score
    with make_engine(backend=backends, verdict=True) as gpu, ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda start: gpu.score(images[start:]).score, range(0, 48, 3))
        for start, scores in zip(range(0, 48, 3), results, strict=True):
            assert scores == pytest.approx(expected[start:], abs=2e-4)
        assert all(gpu.get_stats().device_seconds)
        assert max(gpu.self_check().values()) < 2e-4


def test_out_of_memory_splits_the_batch_and_close_frees_the_device(make_engine, caplog):
    torch.cuda.empty_cache()
    with make_engine(backend="torch", device="cuda", size=512) as gpu:
        expected, peak_bytes = (
            gpu.score(create_probe_images(512)).score[0],
            torch.cuda.memory_reserved(),
        )
    assert torch.cuda.memory_reserved() < peak_bytes / 2
    torch.cuda.set_per_process_memory_fraction(0.4 * peak_bytes / torch.cuda.mem_get_info()[1])
    try:
        with make_engine(backend="torch", device="cuda", size=512) as gpu:
            scores = gpu.score(create_probe_images(512).expand(8, -1, -1, -1)).score
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert scores == pytest.approx([expected] * 8, abs=2e-4)
    assert "out of memory" in caplog.text
