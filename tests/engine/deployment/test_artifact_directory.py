import json
import shutil
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch

from hfi import BackendError
from hfi.apps import cli
from hfi.backends.ort import OrtSession
from hfi.backends.selection import BackendSelection
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP16, FP32
from hfi.deployment import artifact_directory
from hfi.export import graphs
from hfi.export.strict_evaluator import StrictEvaluator
from hfi.kernels.ops import Ops
from hfi.models import registry, storage
from hfi.models.seeded import create_seeded_vgg, save_seeded_autoencoder
from tests.support.images import create_image
from tests.support.models import TINY_OVERRIDES, compute_relative_error
from tests.support.processes import run_python


@pytest.fixture(scope="module")
def export_result(tmp_path_factory):
    """`hfi-export --ae all` on tiny local copies, one of which is missing."""
    root = tmp_path_factory.mktemp("export")
    storage.load_distance(ArtifactStore(root / "out"), "lpips2", create_seeded_vgg)
    with pytest.MonkeyPatch.context() as patch:
        for name in registry.NAMED_ENSEMBLES["all"]:
            source = registry.REGISTRY[name]
            if name != "sdxl":
                save_seeded_autoencoder(
                    source.architecture | TINY_OVERRIDES, root / "models" / name
                )
            local = registry.ModelSource(name, str(root / "models" / name), size=source.size // 4)
            patch.setitem(registry.REGISTRY, name, local)
        exit_code = cli.export(["--ae", "all", "--out", str(root / "out"), "--device", "cpu"])
    return root, exit_code


@pytest.mark.slow
def test_export_continues_after_a_missing_autoencoder(export_result):
    root, exit_code = export_result
    manifest = json.loads((root / "out/manifest.json").read_text())
    assert (exit_code, manifest["format"]) == (1, 1)
    stored = {key.rpartition("/")[2]: model for key, model in manifest["models"].items()}
    assert stored.keys() == {*registry.NAMED_ENSEMBLES["all"], "distance:lpips2"} - {"sdxl"}
    assert stored["sd1"]["stages"] == stored["minisd"]["stages"]
    for stage in (stage for model in stored.values() for stage in model["stages"]):
        for precision in ("fp32", "fp16"):
            entry = manifest["files"][f"onnx/{stage}-{precision}.onnx"]
            assert (entry["weights"], entry["precision"]) == (stage, precision)


@pytest.mark.parametrize("name", ["sd2", "kandinsky", "flux", "flux2"])
@pytest.mark.slow
def test_copied_artifact_directory_serves_every_backend_unchanged(
    export_result, make_engine, tmp_path, name
):
    root, _ = export_result
    directory = shutil.copytree(root / "out", tmp_path / "copy")
    original_manifest = (directory / "manifest.json").read_bytes()
    options = {"ae": root / "models" / name, "size": 128, "artifacts": directory, "verdict": True}
    torch_result, ort_result = (
        make_engine(backend=b, **options).score(create_image(200)) for b in ("torch", "onnxruntime")
    )
    assert torch_result.score == pytest.approx(ort_result.score, abs=1e-5)
    assert (directory / "manifest.json").read_bytes() == original_manifest


@pytest.mark.slow
def test_tensorrt_builds_every_fp16_graph(export_result, tiny_model_paths, artifacts):
    pytest.importorskip("tensorrt_rtx")
    code = """
import sys, tempfile
from pathlib import Path
from hfi.export import graphs
from hfi.export.tensorrt_api import TensorRT
from hfi.models import storage
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP16
store, trt = ArtifactStore(sys.argv[1]), TensorRT("tensorrt_rtx")
stages = [storage.read_stage(path) for path in store.path.glob("weights/*")]
stages += storage.load_distance(ArtifactStore(sys.argv[2]), "dists").stages
with tempfile.TemporaryDirectory() as directory:
    for stage in stages:
        stage_store = ArtifactStore(sys.argv[2]) if stage in stages[-2:] else store
        graph = graphs.get_or_export_graph(stage_store, stage, 128, FP16)
        cache_path, shapes = Path(directory, "timings"), stage.get_input_shapes(128)
        print(len(trt.build_plan(graph, shapes, [2, 16], FP16, cache_path, "SM80")))
"""
    # In a subprocess, because an invalid graph can crash the builder.
    sizes = run_python(code, export_result[0] / "out", artifacts).split()
    assert len(sizes) == 12
    assert min(map(int, sizes)) > 1000


@pytest.mark.slow
def test_graph_accepts_dynamic_batch_and_image_size(export_result):
    store = ArtifactStore(export_result[0] / "out")
    source = registry.resolve_sources(export_result[0] / "models/kandinsky")[0]
    decoder, latent = storage.load_autoencoder(store, source).stages[1], torch.randn(3, 4, 17, 17)
    (expected,) = decoder.pack_weights(Ops())(Ops(), latent)
    session = OrtSession(
        graphs.get_or_export_graph(store, decoder, 136, FP32), torch.device("cpu"), None
    )
    assert compute_relative_error(session(latent)[0], expected) < 1e-5
    evaluator = StrictEvaluator(onnx.load(graphs.get_or_export_graph(store, decoder, 136, FP16)))
    (fp16_output,) = evaluator([latent.half().numpy()])
    assert fp16_output.dtype == np.float16
    assert compute_relative_error(fp16_output, expected) < 1e-2


@pytest.mark.parametrize("failing", ["plan", "check", None])
def test_gpu_export_succeeds_only_if_every_plan_is_built_and_checked(
    failing, engine_flags, artifacts, monkeypatch
):
    built, checked, recorded = [], [], []

    def build_plan(store, stage, size, *_):
        built.append((stage.role, size))
        if failing == "plan" and len(built) == 1:
            raise BackendError("TensorRT could not build it")
        return artifacts / "manifest.json"

    def create_executor(backend):
        def get_runner(job):
            checked.append((backend, job.size))
            if failing == "check":
                raise BackendError("self-check failed")

        return Mock(get_runner=get_runner)

    monkeypatch.setattr(
        artifact_directory,
        "select_backend",
        lambda *_: BackendSelection("torch", torch.device("cuda"), FP16, ""),
    )
    monkeypatch.setattr(artifact_directory, "list_auto_gpu_backends", lambda: ["tensorrt", "torch"])
    monkeypatch.setattr(BackendSelection, "create_backend", lambda selection, _: selection.backend)
    monkeypatch.setattr(artifact_directory, "Executor", create_executor)
    monkeypatch.setattr(artifact_directory, "measure_image_seconds", lambda *_: 0.02)
    monkeypatch.setattr(
        artifact_directory, "record_job_times", lambda *args: recorded.extend(args[3].values())
    )
    monkeypatch.setattr(artifact_directory, "_export_graphs", lambda *_: None)
    monkeypatch.setattr(artifact_directory, "get_or_build_plan", build_plan)
    monkeypatch.setattr(artifact_directory, "compute_max_batch_size", lambda *_: 16)
    assert cli.export(engine_flags) == int(failing is not None)
    assert len(built) == 8  # four stages at two sizes
    checks = [(backend, size) for backend in ("tensorrt", "torch") for size in (64, 128)]
    assert checked == {"plan": checks[2:], "check": checks[:1], None: checks}[failing]
    assert recorded == ([] if failing else [{"tensorrt": 0.02, "torch": 0.02}] * 2)
