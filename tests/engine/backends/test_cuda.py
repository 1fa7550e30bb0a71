"""What the torch backend stores for a GPU, and what `auto` chooses.

The device's properties and the timings are doubles. test_gpu.py runs the same code on a real GPU.
"""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from hfi.apps import cli
from hfi.backends import selection, winograd_accuracy
from hfi.backends.backend_times import record_job_times
from hfi.backends.pytorch import ReferenceBackend
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP16, FP32
from hfi.export import plans, tensorrt_api
from hfi.kernels.ops import Ops
from hfi.models import storage
from hfi.models.model import Model
from hfi.models.perceptual import build_distance
from hfi.models.probes import create_probe_images
from hfi.models.registry import REGISTRY, resolve_sources
from hfi.models.seeded import create_seeded_autoencoder, create_seeded_vgg
from tests.support.processes import COMPILER_ENVIRONMENT, run_python

pytest.importorskip("triton")

from hfi.backends import cuda, tuning
from hfi.backends.gpu_key import get_gpu_directory
from hfi.models.convert import convert_autoencoder

CPU = torch.device("cpu")
PLANTED_SECONDS = {"cudnn": 3, "winograd-4x4": 2, "winograd-6x6": 1}


def create_autoencoder(name="sd2", channels=(32, 128)):
    config = REGISTRY[name].architecture | {"block_out_channels": channels, "layers_per_block": 1}
    config |= {key: config[key][:2] for key in ("down_block_types", "up_block_types")}
    return Model(
        name,
        "",
        convert_autoencoder(create_seeded_autoencoder(config | {"norm_num_groups": 2}), 4, 2),
    )


@pytest.fixture(scope="module")
def distance():
    return Model("lpips1", "", build_distance("lpips1", create_seeded_vgg()))


@pytest.fixture
def tuned_layers(monkeypatch):
    """Makes the CPU look like an A100, and lists each call of the autotuner."""
    calls = []

    def tune_layer(shape, batch_size, candidates, device):
        calls.append((shape, batch_size))
        return {each.name: PLANTED_SECONDS.get(each.name, 1) for each in candidates}

    properties = SimpleNamespace(major=8, minor=0, total_memory=40 * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(tuning, "tune_layer", tune_layer)
    monkeypatch.setattr(tuning, "precompile_kernels", lambda *_: None)
    get_gpu_directory.cache_clear()
    yield calls
    get_gpu_directory.cache_clear()


def test_backend_tunes_once_and_applies_each_stages_accuracy_limit(
    tuned_layers, distance, tmp_path, monkeypatch
):
    monkeypatch.setattr(cuda, "get_max_tile_sizes", lambda *_: [0, 4])
    autoencoder = create_autoencoder()

    def list_algorithms():
        backend = cuda.CudaBackend(ArtifactStore(tmp_path), CPU, FP16)
        backend.prepare_models([autoencoder], distance, 16)
        return [set(backend.list_algorithms(s, 16, 2).values()) for s in autoencoder.stages]

    expected = [{"cudnn"}, {"cudnn", "winograd-4x4"}]
    assert list_algorithms() == expected
    assert len(tuned_layers) == len(set(tuned_layers)) > 0
    tuned_layers.clear()
    assert (list_algorithms(), tuned_layers) == (expected, [])


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("name", ["sd2", "kandinsky"])
def test_tuned_stages_match_the_reference(name, tuned_layers, distance, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "get_max_tile_sizes", lambda *_: [4, 4])
    autoencoder, store = create_autoencoder(name, (64, 128)), ArtifactStore(tmp_path)

    def reconstruct(backend):
        backend.prepare_models([autoencoder], distance, 8)
        x = backend.ops.compute_views(create_probe_images(8), winograd_accuracy._VIEWS[:1])
        for stage in autoencoder.stages:
            (x,) = backend.load_stage(stage, 8)(x)
        return x.float()

    actual = reconstruct(cuda.CudaBackend(store, CPU, FP16))
    expected = reconstruct(ReferenceBackend(store, CPU, FP32))
    assert (actual - expected).norm() < 5e-3 * expected.norm()


def test_tile_size_limits_follow_the_measured_errors(distance, tmp_path, monkeypatch):
    autoencoder, store = create_autoencoder(), ArtifactStore(tmp_path)
    monkeypatch.setattr(winograd_accuracy, "_PROBE_COUNT", 1)

    def get_limits(max_rms_error):
        monkeypatch.setattr(winograd_accuracy, "MAX_RMS_ERROR", max_rms_error)
        return winograd_accuracy.get_max_tile_sizes(store, autoencoder, distance, 16, Ops())

    assert get_limits(0) == [0, 0]
    (path,) = tmp_path.glob("probes/winograd-*")
    _, decoder_errors = json.loads(path.read_text())
    assert 0 < decoder_errors["4"] < decoder_errors["6"] < 1e-3
    assert get_limits(decoder_errors["4"])[1] == 4
    assert get_limits(1e-3) == [6, 6]


@pytest.mark.slow
@pytest.mark.weights
def test_sdxl_encoder_is_denied_winograd_and_its_decoder_is_not(real_artifacts):
    store = ArtifactStore(real_artifacts)
    models = (
        storage.load_autoencoder(store, resolve_sources("sdxl")[0]),
        storage.load_distance(store, "lpips2"),
    )
    encoder, decoder = winograd_accuracy.measure_rms_errors(
        *models, create_probe_images(128, 2), Ops()
    )
    assert min(encoder.values()) > winograd_accuracy.MAX_RMS_ERROR > min(decoder.values())


def test_auto_follows_the_exported_times(tuned_layers, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(selection, "_resolve_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(selection, "find_missing_triton_requirement", lambda: None)
    monkeypatch.setattr(tensorrt_api, "find_tensorrt_module", lambda: "tensorrt")
    monkeypatch.setattr(
        tensorrt_api, "load_tensorrt", lambda: SimpleNamespace(version="tensorrt 11")
    )
    store, device = ArtifactStore(tmp_path), torch.device("cuda", 0)

    def choose_backend():
        return selection.select_backend("auto", "auto", "auto", store).backend

    assert choose_backend() == "torch"
    store.get_or_create_file(
        f"{plans.get_plan_directory(device)}/decoder.plan", {}, lambda path: path.touch()
    )
    assert choose_backend() == "tensorrt"
    record_job_times(store, device, FP16, {"sd2": {"tensorrt": 0.03, "torch": 0.02}})
    assert choose_backend() == "torch"
    record_job_times(store, device, FP16, {"flux": {"tensorrt": 0.02, "torch": 0.05}})
    assert choose_backend() == "tensorrt"
    monkeypatch.setattr("hfi.apps.cli.commands.doctor._run_self_check", lambda _: "skipped")
    cli.main(["doctor", "--artifacts", str(tmp_path)])
    assert "tensorrt 50.0 ms, torch 70.0 ms" in capsys.readouterr().out


@pytest.mark.slow
def test_kernel_cache_serves_a_moved_artifact_directory(tmp_path):
    code = """
import sys, triton
from triton.backends.compiler import GPUTarget
from hfi.backends.kernel_cache import use_kernel_cache
from hfi.common.artifact_store import ArtifactStore
from hfi.kernels.cuda.attention import softmax_kernel
types = dict(zip(softmax_kernel.arg_names, ["*fp32", "*fp16", "i32", "constexpr"]))
source = triton.compiler.ASTSource(softmax_kernel, types, {"BLOCK_SIZE": 64})
with use_kernel_cache(ArtifactStore(sys.argv[1]), "gpu/test"):
    print(triton.compile(source, GPUTarget("cuda", 80, 32)).asm["cubin"].hex())
"""

    def compile_kernel(artifacts, cache_name):
        environment = COMPILER_ENVIRONMENT | {"TRITON_CACHE_DIR": str(tmp_path / cache_name)}
        cubin = run_python(code, artifacts, env=environment)
        return cubin, len(list((tmp_path / cache_name).rglob("*.cubin")))

    cubin, compiled_count = compile_kernel(tmp_path / "first", "cache1")
    assert compiled_count == 1
    assert compile_kernel((tmp_path / "first").rename(tmp_path / "moved"), "cache2") == (cubin, 0)
