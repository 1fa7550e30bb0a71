"""Distinguishes a machine with no GPU from one whose GPU torch cannot use."""

import os
import subprocess
from importlib.metadata import distributions

import torch

from hfi.common.errors import BackendError
from hfi.common.log import log

_MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # by CUDA's major version
_GPU_PACKAGES = {"tensorrt", "onnxruntime-gpu"}
_QUERY_COMMAND = [
    "nvidia-smi",
    "--query-gpu=name,driver_version,memory.total",
    "--format=csv,noheader",
]


def query_nvidia_smi() -> str | None:
    """Return a line for each GPU with its name, driver and memory, or nvidia-smi's error message.

    Returns None if the machine has no NVIDIA driver or no GPU.
    """
    try:
        process = subprocess.run(_QUERY_COMMAND, capture_output=True, text=True, timeout=30)
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        return "nvidia-smi timed out"
    output = (process.stdout + process.stderr).strip()
    return None if not output or "No devices were found" in output else output


def diagnose_unusable_gpu() -> str | None:
    """Given that torch detects no GPU, return the cause and the fix, or None if there is no GPU."""
    if (
        os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        or (output := query_nvidia_smi()) is None
    ):
        return None
    first_line = output.splitlines()[0]
    name, _, rest = first_line.partition(", ")
    driver, cuda_version = rest.partition(".")[0], torch.version.cuda
    if not driver.isdecimal():
        return f"NVIDIA's driver does not work ({first_line}): repair it, or restart the machine"
    if cuda_version is None:
        return f"the {name} cannot be used by this CPU build of torch: install a CUDA build"
    if int(driver) < (min_driver := _MIN_DRIVER_VERSIONS.get(cuda_version.partition(".")[0], 0)):
        return (
            f"the {name} has driver R{driver}, and torch's CUDA {cuda_version} needs "
            f"R{min_driver}: upgrade the driver, or install for CUDA 12 as docs/gpu.md shows"
        )
    return (
        f"torch's CUDA {cuda_version} cannot start on the {name} (driver R{driver}): check "
        "CUDA_VISIBLE_DEVICES, and that a container was started with --gpus"
    )


def report_unusable_gpu() -> None:
    """Raise if a GPU extra is installed, since the user then expects the GPU. Otherwise warn."""
    if (cause := diagnose_unusable_gpu()) is None:
        return
    if has_gpu_extra():
        raise BackendError(f'{cause}. To run on the CPU, pass device="cpu" (--device cpu)')
    log.warning("running on the CPU, since %s", cause)


def has_gpu_extra() -> bool:
    return any(any(distributions(name=name)) for name in _GPU_PACKAGES)
