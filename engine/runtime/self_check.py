"""Checks a backend on the probe image, a synthetic image with known reference distances."""

import json
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from hfi.backends.base import Backend
from hfi.backends.pytorch import ReferenceBackend
from hfi.common import versions
from hfi.common.artifact_store import ArtifactStore
from hfi.common.errors import BackendError
from hfi.common.log import log
from hfi.common.precision import FP32
from hfi.models.model import Model
from hfi.models.probes import create_probe_images
from hfi.models.stage import compute_digest
from hfi.runtime.pipeline import Job, Pipeline
from hfi.runtime.runner import Runner


def check_backend(backend: Backend, job: Job, runner: Runner) -> float:
    """Return the maximum error on the probe image.

    On a GPU, a full batch and a single image use different kernels, so both are checked.

    Raises:
        BackendError: The error in any row exceeds the precision's tolerance.
    """
    expected = get_expected_distances(backend.store, job)
    tolerances = backend.precision.compute_tolerances(expected)
    batch_sizes, max_error = runner.get_warmup_batch_sizes(), 0.0
    for batch_size in sorted({max(batch_sizes), 1}, reverse=True):
        errors = np.abs(runner(list(create_probe_images(job.side)) * batch_size) - expected)
        if not (errors <= tolerances).all():
            raise BackendError(
                f"self-check failed: {describe_largest_excess(errors, tolerances)} "
                f"(backend={backend.name}, precision={backend.precision.name}, "
                f"device={backend.device}, size={job.size}, batch_size={batch_size}). "
                "Select another backend or precision"
            )
        max_error = max(max_error, float(errors.max()))
    return max_error


def describe_largest_excess(errors: NDArray[np.floating], tolerances: NDArray[np.floating]) -> str:
    """Describe the error that exceeds its tolerance by the most, or the first NaN."""
    errors, tolerances = np.broadcast_arrays(errors, tolerances)
    index = np.argmax(errors - tolerances)
    return f"error {errors.flat[index]:.1e} exceeds tolerance {tolerances.flat[index]:.1e}"


def get_expected_distances(store: ArtifactStore, job: Job) -> NDArray[np.float64]:
    """Return the probe image's (autoencoders, views) distances by the FP32 reference on the CPU."""

    def get_reference_distances(autoencoder: Model) -> list[float]:
        subjob = job._replace(autoencoders=(autoencoder,))

        def write_distances(path: Path) -> None:
            log.info("%s: computing reference distances at %d px", autoencoder.label, job.size)
            backend = ReferenceBackend(store, torch.device("cpu"), FP32)
            runner = Runner(Pipeline(backend, subjob), 1, backend)
            path.write_text(json.dumps(runner(list(create_probe_images(job.side)))[0, 0].tolist()))

        names = " ".join([*map(str, subjob.views), *(stage.name for stage in subjob.list_stages())])
        name = f"probes/{compute_digest(names, {})[:16]}-{job.size}.json"
        cache_key = {"weights": names, "size": job.size, "version": versions.SCORE}
        path = store.get_or_create_file(name, cache_key, write_distances)
        return list(json.loads(path.read_text()))

    return np.array([get_reference_distances(autoencoder) for autoencoder in job.autoencoders])
