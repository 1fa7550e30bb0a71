"""ONNX graphs to TensorRT engines ("plans") in the artifact directory."""

import re
from pathlib import Path

import torch

from hfi.common import versions
from hfi.common.artifact_store import ArtifactStore
from hfi.common.log import log
from hfi.common.precision import Precision
from hfi.export import tensorrt_api
from hfi.export.graphs import get_or_export_graph
from hfi.models.stage import Stage


def get_plan_directory(device: torch.device) -> str:
    """Return the plans' directory, relative to the artifact directory."""
    return "tensorrt/" + re.sub(
        r"[^\w.]+", "-", f"{tensorrt_api.load_tensorrt().version} {_describe_gpu(device)}"
    )


def _describe_gpu(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} sm{major}{minor}"


def get_or_build_plan(
    store: ArtifactStore,
    stage: Stage,
    size: int,
    precision: Precision,
    device: torch.device,
    batch_sizes: list[int],
) -> Path:
    """A plan with one profile for each of `batch_sizes`, for one TensorRT and GPU model."""
    trt = tensorrt_api.load_tensorrt()

    def write_plan(path: Path) -> None:
        graph_path = get_or_export_graph(store, stage, size, precision)
        # A warning, so that a program that has not set up logging still shows why it waits.
        log.warning(
            "building the TensorRT %s plan for %d px (once; this may take minutes)",
            stage.role,
            size,
        )
        with torch.cuda.device(device):
            timing_cache_path = path.parent / "timing.cache"
            path.write_bytes(
                trt.build_plan(
                    graph_path,
                    stage.get_input_shapes(size),
                    batch_sizes,
                    precision,
                    timing_cache_path,
                )
            )

    cache_key = {
        "weights": stage.name,
        "size": size,
        "precision": precision.name,
        "version": [versions.GRAPHS, versions.PLANS],
        "batch": batch_sizes,
        "runtime": trt.version,
        "gpu": _describe_gpu(device),
    }
    name = f"{get_plan_directory(device)}/{stage.name}-{size}-{precision.name}.plan"
    return store.get_or_create_file(name, cache_key, write_plan)
