"""Populates an artifact directory with every file that an engine with the given options needs."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from hfi.backends.backend_times import JobTimes, record_job_times
from hfi.backends.batch_policy import compute_max_batch_size, list_profile_batch_sizes
from hfi.backends.selection import BackendSelection, list_auto_gpu_backends, select_backend
from hfi.common.artifact_store import ArtifactStore
from hfi.common.errors import HfiError, require_one_of
from hfi.common.log import log
from hfi.common.precision import PRECISIONS, Precision
from hfi.config import Config
from hfi.detection.detector import Detector
from hfi.export.graphs import get_or_export_graph
from hfi.export.plans import get_or_build_plan
from hfi.models import storage
from hfi.runtime.executor import Executor
from hfi.runtime.pipeline import Job
from hfi.runtime.profiling import measure_image_seconds
from hfi.runtime.self_check import get_expected_distances


@dataclass
class ExportSummary:
    directory: Path
    selection: BackendSelection
    # Each file's role, and the autoencoders and distances that use it.
    files: dict[Path, tuple[str, list[str]]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # the autoencoders' labels

    def add_file(self, path: Path, role: str, model_label: str) -> None:
        labels = self.files.setdefault(path, (role, []))[1]
        if model_label not in labels:
            labels.append(model_label)

    def add_failure(self, label: str, error: Exception) -> None:
        log.error("%s: %s", label, error)
        if label not in self.failures:
            self.failures.append(label)


def export_artifacts(variants: Sequence[Config]) -> ExportSummary:
    """`variants` differ only in size. A failed autoencoder or plan does not stop the rest."""
    config = variants[0]
    require_one_of("precision", config.precision, ["auto", *PRECISIONS])
    precisions = [p for name, p in PRECISIONS.items() if config.precision in ("auto", name)]
    selection = select_backend(config.backend, config.device, "auto")  # a CPU can export FP16 too
    if selection.device.type == "cuda":
        selection = select_backend(config.backend, config.device, config.precision)
    store = ArtifactStore(config.artifacts, repair=True)
    summary = ExportSummary(store.path, selection)
    storage.load_distance(store, config.distance)  # a failure here is fatal: every job needs it
    for i, source in enumerate(config.sources, 1):
        log.info("[%d of %d] %s", i, len(config.sources), source.label)
        try:
            detectors = [Detector(replace(variant, ae=source.label), store) for variant in variants]
            jobs = [job for detector in detectors for job in detector.jobs]
            _export_graphs(store, jobs, precisions, summary)
            if selection.device.type == "cuda":
                is_auto = config.backend == "auto"
                backends = list_auto_gpu_backends() if is_auto else [selection.backend]
                _prepare_gpu_backends(store, jobs, backends, summary)
        except (HfiError, ValueError) as error:
            summary.add_failure(source.label, error)
        gc.collect()  # the next autoencoder needs the device's memory
    if selection.device.type == "cuda":
        summary.selection = select_backend(config.backend, config.device, config.precision, store)
        log.info("the backend is %s: %s", summary.selection.backend, summary.selection.reason)
    return summary


def _export_graphs(
    store: ArtifactStore,
    jobs: Sequence[Job],
    precisions: Sequence[Precision],
    summary: ExportSummary,
) -> None:
    for job in jobs:
        for model in (*job.autoencoders, job.distance):
            for stage in model.stages:
                if stage.file:  # the verdict's distance is derived from stored weights
                    summary.add_file(stage.file, f"{stage.role}, weights", model.label)
                for precision in precisions:
                    path = get_or_export_graph(store, stage, job.size, precision)
                    summary.add_file(path, f"{stage.role}, ONNX {precision.name}", model.label)
        get_expected_distances(store, job)


def _prepare_gpu_backends(
    store: ArtifactStore, jobs: Sequence[Job], backends: Sequence[str], summary: ExportSummary
) -> None:
    """Build or tune each backend, and check it. With several, also time them for `auto`."""
    selection, label = summary.selection, jobs[0].autoencoders[0].label
    if "tensorrt" in backends:
        _build_plans(store, jobs, label, summary)
    job_times: JobTimes = {str(job): {} for job in jobs}
    for backend in backends:
        if backend == "tensorrt" and label in summary.failures:
            continue
        executor = Executor(replace(selection, backend=backend).create_backend(store))
        for job in jobs:
            log.info("checking %s on %s", job, backend)
            executor.get_runner(job)  # tunes and loads it, and checks a full batch
            if len(backends) > 1:
                job_times[str(job)][backend] = measure_image_seconds(executor, job)
        del executor
        gc.collect()  # the next backend needs the device memory
        torch.cuda.empty_cache()
    if len(backends) > 1 and label not in summary.failures:
        record_job_times(store, selection.device, selection.precision, job_times)


def _build_plans(
    store: ArtifactStore, jobs: Sequence[Job], label: str, summary: ExportSummary
) -> None:
    selection = summary.selection
    required_plans = {
        (stage.name, job.size): (stage, job.size, model.label)
        for job in jobs
        for model in (*job.autoencoders, job.distance)
        for stage in model.stages
    }
    for stage, size, model_label in required_plans.values():
        try:
            max_batch_size = compute_max_batch_size(
                stage, size, selection.precision, selection.device
            )
            batch_sizes = list_profile_batch_sizes(max_batch_size)
            path = get_or_build_plan(
                store, stage, size, selection.precision, selection.device, batch_sizes
            )
            summary.add_file(path, f"{stage.role}, TensorRT at {size} px", model_label)
        except HfiError as error:
            summary.add_failure(label, error)
