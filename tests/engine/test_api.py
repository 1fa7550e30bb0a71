import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import hfi
from hfi import HfiError
from hfi.models import registry
from hfi.models.probes import create_extreme_images, create_probe_images
from tests.support.engines import get_executor
from tests.support.images import create_image
from tests.support.paths import ROOT
from tests.support.processes import run_python


@pytest.mark.parametrize("backend", ["torch", pytest.param("onnxruntime", marks=pytest.mark.slow)])
def test_score_is_independent_of_batch_size_and_index(make_engine, backend):
    engine, images = make_engine(backend=backend), create_extreme_images(64)
    individual_scores = np.array([engine.score(image).score[0] for image in images])
    order = np.random.default_rng(0).integers(5, size=engine.batch_size + 3)
    assert np.isfinite(individual_scores).all()
    assert np.abs(engine.score(images[order]).score - individual_scores[order]).max() < 1e-6


def test_score_is_minimum_over_ensemble_of_mixed_sizes(make_engine, tiny_model_paths, monkeypatch):
    for name, path, size in zip(("small", "large"), tiny_model_paths, (64, 96), strict=True):
        monkeypatch.setitem(registry.REGISTRY, name, registry.ModelSource(name, path, size=size))
    images = create_probe_images(100, 3)
    result = make_engine(ae=["small", "large"], size=None).score(images)
    individual_scores = [
        make_engine(ae=p, size=s).score(images).score
        for p, s in zip(tiny_model_paths, (64, 96), strict=True)
    ]
    assert result.score.dtype == np.float32
    assert np.array_equal(result.score, np.min(individual_scores, 0))
    assert result.ae == [("small", "large")[a] for a in np.argmin(individual_scores, 0)]
    per_ae = result.per_ae["large"]
    assert np.array_equal(per_ae["x"] - per_ae["blur"], individual_scores[1])


def test_score_returns_empty_result_for_empty_batch(engine):
    for batch in ([], np.empty((0, 64, 64, 3), np.uint8), iter(())):
        result = engine.score(batch)
        assert (len(result), result.score.shape, result.verdict) == (0, (0,), [])


def test_score_is_thread_safe(engine):
    images = create_probe_images(64, 12)
    expected = engine.score(images).score
    expected_copy = expected.copy()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda i: engine.score(images[i : i + 2]).score, range(11)))
    for i, scores in enumerate(results):
        assert scores == pytest.approx(expected[i : i + 2], abs=1e-7)
    assert np.array_equal(expected, expected_copy)


def test_engine_preserves_global_state_and_ignores_autocast(make_engine, engine):
    def get_global_state():
        return (
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.backends.cudnn.benchmark,
            torch.random.get_rng_state().tolist(),
            Image.MAX_IMAGE_PIXELS,
            list(warnings.filters),
        )

    expected, initial_state = (
        make_engine(lowpass="dct").score(create_image()).score,
        get_global_state(),
    )
    with torch.autocast("cpu"):
        assert make_engine(lowpass="dct").score(Image.fromarray(create_image())).score == expected
    assert get_global_state() == initial_state


def test_close_frees_backend_and_rejects_later_calls(make_engine):
    with make_engine() as engine:
        backend = weakref.ref(get_executor(engine).backend)
    gc.collect()
    assert backend() is None
    with pytest.raises(HfiError, match="closed"):
        engine.score(create_image())


@pytest.mark.slow
def test_warm_start_needs_no_diffusers_hub_or_compilation(engine, tiny_model_paths, artifacts):
    expected = engine.score(create_image()).score[0]
    code = """
import sys
from hfi import Engine
from hfi.kernels.cpu.winograd import run_conv
from tests.support.images import create_image
engine = Engine(sys.argv[1], size=64, device="cpu", artifacts=sys.argv[2])
print(engine.score(create_image()).score[0])
assert not {"diffusers", "huggingface_hub", "onnx", "matplotlib", "pyarrow"} & set(sys.modules)
assert run_conv.stats.cache_hits and not run_conv.stats.cache_misses
"""
    assert float(run_python(code, tiny_model_paths[0], artifacts)) == pytest.approx(
        expected, abs=1e-7
    )


def test_api_reference_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    names = [
        *hfi.__all__,
        *vars(hfi.Engine),
        *hfi.Row.__annotations__,
        *hfi.Explanation.__annotations__,
    ]
    assert [name for name in names if not name.startswith("_") and f"`{name}" not in page] == []
