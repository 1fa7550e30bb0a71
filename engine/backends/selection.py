"""Resolves and validates the requested backend, device and precision."""

from dataclasses import dataclass, replace

import torch

from hfi.backends import gpu_diagnosis
from hfi.backends.backend_times import COMPARED_BACKENDS, read_total_times
from hfi.backends.base import Backend
from hfi.backends.ort import OrtBackend, import_onnxruntime
from hfi.backends.pytorch import CpuBackend, find_missing_triton_requirement
from hfi.backends.trt import TrtBackend
from hfi.common.artifact_store import ArtifactStore
from hfi.common.errors import BackendError, require_one_of
from hfi.common.precision import FP16, FP32, PRECISIONS, Precision
from hfi.export import plans, tensorrt_api

BACKENDS = ("tensorrt", "onnxruntime", "torch")
_NO_GPU_REASON = "torch detects no CUDA device"


@dataclass(frozen=True)
class BackendSelection:
    backend: str
    device: torch.device
    precision: Precision
    reason: str

    def create_backend(self, store: ArtifactStore) -> Backend:
        if self.backend != "torch":
            backend_class = TrtBackend if self.backend == "tensorrt" else OrtBackend
            return backend_class(store, self.device, self.precision)
        if self.device.type == "cpu":
            return CpuBackend(store, self.device, self.precision)
        if missing := find_missing_triton_requirement():
            raise BackendError(f"on a GPU, backend='torch' needs {missing}")
        from hfi.backends.cuda import CudaBackend  # imports Triton

        return CudaBackend(store, self.device, self.precision)


def select_backend(
    backend: str, device: str, precision: str, store: ArtifactStore | None = None
) -> BackendSelection:
    """Resolve each `auto`. On a GPU, `store` may hold the backends' times from `hfi-export`."""
    require_one_of("backend", backend, ["auto", *BACKENDS])
    require_one_of("precision", precision, ["auto", *PRECISIONS])
    resolved_device, *other_devices = resolve_devices(device)
    if other_devices:
        raise ValueError(f"this command takes one device, such as cuda:0; got device={device!r}")
    on_gpu, reason = resolved_device.type == "cuda", "it was requested"
    cpu_reason = _NO_GPU_REASON if device == "auto" else "the CPU was requested"
    resolved_precision = PRECISIONS.get(precision, FP16 if on_gpu else FP32)
    if backend == "auto" and on_gpu:
        backend, reason = _choose_gpu_backend(store, resolved_device, resolved_precision)
    elif backend == "auto":
        backend = "torch"
        reason = f"{cpu_reason}, and its Winograd kernels are the fastest on a CPU"

    if backend == "tensorrt":
        if not on_gpu:
            raise BackendError(
                f"tensorrt needs a GPU and hfi-engine's `gpu` extra, but {cpu_reason}"
            )
        tensorrt_api.load_tensorrt()
    elif backend == "onnxruntime":
        import_onnxruntime(resolved_device)
    if resolved_precision.needs_gpu and not on_gpu:
        raise BackendError(f"precision {precision} needs a GPU, but {cpu_reason}")
    return BackendSelection(backend, resolved_device, resolved_precision, reason)


def select_backends(
    backend: str, devices: str, precision: str, store: ArtifactStore
) -> list[BackendSelection]:
    """Return a selection for each device. The first device resolves each `auto` for all."""
    resolved_devices = resolve_devices(devices)
    first_device = str(resolved_devices[0]) if len(resolved_devices) > 1 else devices
    selection = select_backend(backend, first_device, precision, store)
    return [replace(selection, device=device) for device in resolved_devices]


def resolve_devices(names: str) -> list[torch.device]:
    """Resolve one device name, `cuda:all`, or a comma-separated list of distinct GPUs."""
    if names == "cuda:all":
        _resolve_device("cuda")
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    name_list = [name.strip() for name in names.split(",")]
    if len(name_list) > 1 and not all(name.startswith("cuda") for name in name_list):
        raise ValueError(f"a list of devices must contain only GPUs, as cuda:N; got {names!r}")
    devices = [_resolve_device(name) for name in name_list]
    if len(set(devices)) < len(devices):
        raise ValueError(f"a list of devices must not repeat a device; got {names!r}")
    return devices


def list_auto_gpu_backends() -> list[str]:
    """The backends that `auto` can choose on a GPU, with the packages that are installed."""
    # TensorRT-RTX runs only on request: it does not support data center GPUs such as the H100.
    if tensorrt_api.find_tensorrt_module() != "tensorrt":
        return ["torch"]
    return ["tensorrt"] if find_missing_triton_requirement() else list(COMPARED_BACKENDS)


def _choose_gpu_backend(
    store: ArtifactStore | None, device: torch.device, precision: Precision
) -> tuple[str, str]:
    """The backend's name, and the reason."""
    match list_auto_gpu_backends():
        case ["torch"]:
            return "torch", "there is a GPU, but TensorRT is not installed"
        case ["tensorrt"]:
            return "tensorrt", f"on a GPU, torch needs {find_missing_triton_requirement()}"
    if store is not None and (seconds := read_total_times(store, device, precision)):
        times = ", ".join(f"{name} {1000 * time:.1f} ms" for name, time in seconds.items())
        return min(seconds, key=seconds.__getitem__), f"hfi-export timed {times} on this GPU"
    untimed_reason = "hfi-export has not timed the backends on this GPU"
    if store is not None and any((store.path / plans.get_plan_directory(device)).glob("*.plan")):
        return "tensorrt", f"{untimed_reason}, and TensorRT's plans are already built"
    return "torch", untimed_reason


def _resolve_device(name: str) -> torch.device:
    if name == "auto" and not torch.cuda.is_available():
        gpu_diagnosis.report_unusable_gpu()
        return torch.device("cpu")
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    if name not in ("auto", "cuda") and not (kind == "cuda" and index.isdecimal()):
        raise ValueError(
            f"unknown device {name!r}; expected one of auto, cpu, cuda, cuda:N, cuda:all"
        )
    if not torch.cuda.is_available():
        raise BackendError(
            f"device {name} was requested, but "
            f"{gpu_diagnosis.diagnose_unusable_gpu() or _NO_GPU_REASON}"
        )
    if int(index or 0) >= (device_count := torch.cuda.device_count()):
        raise BackendError(
            f"device {name} was requested, but the CUDA device count is {device_count}"
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())
