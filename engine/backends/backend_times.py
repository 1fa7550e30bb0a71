"""How long each GPU backend took when `hfi-export` timed it. `backend="auto"` follows this."""

import json
from collections.abc import Mapping

import torch

from hfi.backends.gpu_key import get_gpu_directory
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import Precision
from hfi.export import tensorrt_api

COMPARED_BACKENDS = ("tensorrt", "torch")

JobTimes = dict[str, dict[str, float]]  # job -> backend -> seconds for one image


def read_total_times(
    store: ArtifactStore, device: torch.device, precision: Precision
) -> dict[str, float]:
    """Each backend's seconds for one image through all timed jobs. Empty if none was timed."""
    jobs = _read_job_times(store, _get_file_name(device, precision)).values()
    return {name: sum(job[name] for job in jobs) for name in COMPARED_BACKENDS if jobs}


def record_job_times(
    store: ArtifactStore,
    device: torch.device,
    precision: Precision,
    job_times: Mapping[str, dict[str, float]],
) -> None:
    name = _get_file_name(device, precision)
    with store.lock_for_writing(name):
        merged = json.dumps(_read_job_times(store, name) | dict(job_times), indent=1)
        store.set_entry("files", name, None)
        store.get_or_create_file(name, {}, lambda path: path.write_text(merged))


def _read_job_times(store: ArtifactStore, name: str) -> JobTimes:
    path = store.find_file(name, {})
    return {} if path is None else dict(json.loads(path.read_text()))


def _get_file_name(device: torch.device, precision: Precision) -> str:
    version = tensorrt_api.load_tensorrt().version.replace(" ", "-")
    return f"{get_gpu_directory(device)}/backends-{version}-{precision.name}.json"
