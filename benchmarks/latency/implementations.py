"""The implementations that `hfi-bench` times. Each maps 8-bit pixels on the host to scores."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor

from hfi import Engine
from hfi.backends.batch_policy import list_profile_batch_sizes
from hfi.backends.ort import OrtSession
from hfi.backends.trt import PlanRunner, Workspace
from hfi.benchmarks.latency.case import BenchmarkCase, Scorer
from hfi.common.artifact_store import ArtifactStore
from hfi.common.cores import count_usable_cores
from hfi.common.precision import PRECISIONS
from hfi.config import Config
from hfi.export import tensorrt_api
from hfi.models import storage
from hfi.models.probes import create_probe_images

REFERENCE_NAME = "diffusers, eager FP32"


@dataclass(frozen=True)
class Implementation:
    name: str
    create_scorer: Callable[[BenchmarkCase], Scorer]
    # "ours" (this engine) and "peer" (another runtime) compute the same HFI sample.
    # "extra" is this engine on another job, and "baseline" is a method other than HFI.
    kind: Literal["ours", "peer", "extra", "baseline"]
    time_scale: float = 1  # extrapolates the measured time if only part of the work runs
    uses_plain_graph: bool = False


def list_implementations(case: BenchmarkCase) -> list[Implementation]:
    """Return the engine's backends, the peers and the baselines whose packages are installed."""
    on_gpu, has_ort = case.device != "cpu", bool(find_spec("onnxruntime"))
    has_trt = on_gpu and bool(tensorrt_api.find_tensorrt_module())
    available = {"tensorrt": has_trt, "torch": True, "onnxruntime": has_ort}
    backends = [name for name, is_available in available.items() if is_available]
    implementations = [
        Implementation(f"hfi-engine, {name}", partial(_create_engine_scorer, backend=name), "ours")
        for name in backends
    ]
    implementations += [
        *_FILE_IMPLEMENTATIONS,
        Implementation(REFERENCE_NAME, _create_eager_scorer, "peer"),
        Implementation("diffusers, channels-last, compiled", _create_compiled_scorer, "peer"),
    ]
    if on_gpu:
        create_scorer = partial(_create_compiled_scorer, mode="max-autotune")
        implementations.append(
            Implementation("diffusers, max-autotune, CUDA graphs", create_scorer, "peer")
        )
    if has_ort:
        implementations.append(
            Implementation(
                "plain export, ONNX Runtime",
                _create_onnxruntime_scorer,
                "peer",
                uses_plain_graph=True,
            )
        )
    if not on_gpu and find_spec("openvino"):
        for name, hint in (("FP32", {"INFERENCE_PRECISION_HINT": "f32"}), ("its default", {})):
            create_scorer = partial(_create_openvino_scorer, hint=hint)
            implementations.append(
                Implementation(
                    f"plain export, OpenVINO, {name}", create_scorer, "peer", uses_plain_graph=True
                )
            )
    if has_trt:
        implementations.append(
            Implementation(
                "plain export, TensorRT", _create_tensorrt_scorer, "peer", uses_plain_graph=True
            )
        )
    steps = 100 if on_gpu else 2
    tracer_name = "LatentTracer" + ("" if on_gpu else f" (extrapolated from {steps} of 100 steps)")
    return [
        *implementations,
        Implementation("AEROBLADE, eager FP32", _create_aeroblade_scorer, "baseline"),
        Implementation(
            tracer_name, partial(_create_latent_tracer_scorer, steps=steps), "baseline", 100 / steps
        ),
    ]


def list_interfaces() -> list[Implementation]:
    """Return the default backend with each input type."""
    return [
        Implementation("hfi-engine, arrays", _create_engine_scorer, "ours"),
        Implementation("hfi-engine, float tensors", _create_tensor_scorer, "ours"),
        Implementation("hfi-engine, 12-megapixel JPEG files", _create_large_jpeg_scorer, "extra"),
        Implementation(
            "hfi-engine, two that share an encoder", _create_shared_encoder_scorer, "extra"
        ),
        *_FILE_IMPLEMENTATIONS,
    ]


@dataclass(frozen=True)
class EngineScorer:
    engine: Engine
    convert_input: Callable[[Any], Any] = lambda pixels: pixels  # pixels -> the engine's input

    def __call__(self, pixels: Any) -> Any:
        return self.engine.score(self.convert_input(pixels)).score


def _create_engine_scorer(case: BenchmarkCase, **options: Any) -> Scorer:
    return EngineScorer(case.create_engine(**{"verdict": False} | options))


def _create_file_scorer(case: BenchmarkCase, **options: Any) -> Scorer:
    """Use the default ensemble. Each call scores the next files, since verdict costs vary."""
    files = cycle(case.files)
    engine = case.create_engine(ae=case.ensemble, **options)
    return EngineScorer(engine, lambda pixels: list(islice(files, len(pixels))))


_FILE_IMPLEMENTATIONS = [
    Implementation("hfi-engine, default job on files", _create_file_scorer, "extra"),
    Implementation(
        "hfi-engine, verdict alone on files",
        partial(_create_file_scorer, method="symmetry", size=None, distance=Config.distance),
        "extra",
    ),
]


def _create_tensor_scorer(case: BenchmarkCase) -> Scorer:
    return EngineScorer(case.create_engine(verdict=False), case.convert_pixels)


def _create_large_jpeg_scorer(case: BenchmarkCase) -> Scorer:
    engine, path = case.create_engine(verdict=False), case.temporary_directory / "large.jpg"
    Image.fromarray(create_probe_images(1000)[0].repeat(3, 4, 1).numpy()).save(path, quality=92)
    return EngineScorer(engine, lambda pixels: [path] * len(pixels))


def _create_shared_encoder_scorer(case: BenchmarkCase) -> Scorer:
    variant_path = case.temporary_directory / "variant"
    if not variant_path.exists():
        model = case.load_diffusers_distance().model
        next(model.decoder.parameters()).mul_(1.01)
        model.save_pretrained(variant_path)
    # A temporary store keeps the variant out of the user's cache.
    store = ArtifactStore(case.temporary_directory / "artifacts")
    storage.load_distance(store, case.distance, case.load_vgg_weights)
    return _create_engine_scorer(case, ae=[case.ae, variant_path], artifacts=store.path)


def _create_eager_scorer(case: BenchmarkCase) -> Scorer:
    return replace(case, precision="fp32").create_hfi_scorer(
        case.load_diffusers_distance(runs_all_levels=True).to(case.device)
    )


def _create_compiled_scorer(case: BenchmarkCase, mode: str = "default") -> Scorer:
    module = case.load_diffusers_distance(case.precision).to(
        case.device, memory_format=torch.channels_last
    )
    options = torch._inductor.list_mode_options(mode) | {"freezing": True}
    compiled = torch.compile(module, dynamic=False, options=options)
    # The next replay of a CUDA graph overwrites its output.
    return case.create_hfi_scorer(
        lambda x: compiled(x.contiguous(memory_format=torch.channels_last)).clone()
    )


def _create_onnxruntime_scorer(case: BenchmarkCase) -> Scorer:
    device = torch.device(case.device)
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    session = OrtSession(case.get_or_export_plain_graph(), device, stream)
    # Its norms run in FP32, one primitive at a time, and its arena never frees memory.
    return case.create_hfi_scorer(lambda x: session(x)[0], max_batch_size_at_512=4)


def _create_openvino_scorer(case: BenchmarkCase, hint: dict[str, str]) -> Scorer:
    # Its package reports each import to Google Analytics, unless this module is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    model = core.read_model(case.get_or_export_plain_graph())
    options = {**hint, "INFERENCE_NUM_THREADS": count_usable_cores()}
    compiled: dict[int, Any] = {}

    def compute_distance(x: Tensor) -> Tensor:
        if len(x) not in compiled:  # OpenVINO is fastest with static shapes
            model.reshape(list(x.shape))
            compiled[len(x)] = core.compile_model(model, "CPU", options)
        return torch.from_numpy(compiled[len(x)](x.numpy())[0])

    return case.create_hfi_scorer(compute_distance)


def _create_tensorrt_scorer(case: BenchmarkCase) -> Scorer:
    trt, precision = tensorrt_api.load_tensorrt(), PRECISIONS[case.precision]
    max_batch_size = case.get_max_batch_size(16 * 16 // precision.bits)
    batch_sizes, shapes = (
        list_profile_batch_sizes(max_batch_size),
        {"image": (3, case.size, case.size)},
    )
    path = case.temporary_directory / "plain.plan"
    if not path.exists():
        path.write_bytes(
            trt.build_plan(case.get_or_export_plain_graph(), shapes, batch_sizes, precision)
        )
    plan = PlanRunner(trt, path.read_bytes(), ["image"], ["distance"], batch_sizes, Workspace())
    return case.create_hfi_scorer(lambda x: plan(x)[0])


def _create_aeroblade_scorer(case: BenchmarkCase) -> Scorer:
    module = case.load_diffusers_distance(runs_all_levels=True).to(case.device)
    return lambda pixels: module(case.convert_pixels(pixels)).cpu().numpy()


def _create_latent_tracer_scorer(case: BenchmarkCase, steps: int) -> Scorer:
    from hfi.benchmarks.latency.diffusers_baselines import run_latent_tracer

    model = case.load_diffusers_distance().model.to(case.device)
    return lambda pixels: [
        float(run_latent_tracer(model, x[None], steps)) for x in case.convert_pixels(pixels)
    ]
