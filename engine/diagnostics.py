"""Describes the machine and its backends.

Each function does its own imports, so that a broken package fails only the check that needs it.
"""

import os
import shutil


def describe_processor() -> str:
    import torch

    from hfi.common.cores import count_usable_cores

    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{count_usable_cores()} cores, {capability}, {memory_gb:.0f} GB"


def describe_gpus() -> str:
    from hfi.backends.gpu_diagnosis import query_nvidia_smi

    return query_nvidia_smi() or "no GPU"


def describe_cuda() -> str:
    import torch

    if torch.version.cuda is None:
        return "torch is a CPU build"
    lines = [f"torch is built for CUDA {torch.version.cuda}"]
    if torch.cuda.is_available():
        lines[0] += f", with cuDNN {torch.backends.cudnn.version()}"
        for index in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(index)
            free_gb, total_gb = (f"{size / 1e9:.1f}" for size in torch.cuda.mem_get_info(index))
            name = torch.cuda.get_device_name(index)
            lines.append(
                f"cuda:{index} is {name}, sm{major}{minor}, with {free_gb} of {total_gb} GB free"
            )
    return "\n".join(lines)


def describe_triton_requirements() -> str:
    from hfi.backends.pytorch import find_missing_triton_requirement

    return find_missing_triton_requirement() or "nothing more"


def describe_artifacts(artifacts: str | None) -> str:
    from hfi.common.artifact_store import ArtifactStore

    store = ArtifactStore(artifacts)
    if store.is_empty():
        return f"{store.path}, with no export yet"
    return f"{store.path}, with {shutil.disk_usage(store.path).free / 1e9:.0f} GB free"


def describe_backend(backend: str, device: str, precision: str, artifacts: str | None) -> str:
    from hfi.backends.selection import select_backends
    from hfi.common.artifact_store import ArtifactStore

    return "\n".join(
        f"{selection.backend} on {selection.device} in {selection.precision.name}: "
        f"{selection.reason}"
        for selection in select_backends(backend, device, precision, ArtifactStore(artifacts))
    )


def create_health_check_image() -> object:
    """A synthetic image that is large and detailed enough to run every network of an engine."""
    from hfi.models.probes import create_probe_images

    return create_probe_images(256)[0]
