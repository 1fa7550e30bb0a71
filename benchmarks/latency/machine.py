"""The hardware that a benchmark runs on."""

import platform
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from hfi.backends.selection import select_backend
from hfi.common.cores import count_usable_cores


class Machine(NamedTuple):
    device: str
    precision: str
    description: str


def detect_machine(device: str, precision: str) -> Machine:
    """Resolve `auto` as `Engine` does."""
    selection = select_backend("auto", device, precision)
    device, precision = str(selection.device), selection.precision.name
    return Machine(device, precision, describe_machine([device], precision))


def describe_machine(devices: Sequence[str], precision: str) -> str:
    gpus = Counter(torch.cuda.get_device_name(device) for device in devices if device != "cpu")
    names = [name if count == 1 else f"{count} x {name}" for name, count in gpus.items()]
    details = f"{count_usable_cores()} cores, {precision}, torch {torch.__version__}"
    return f"{', '.join(names) or _describe_processor()}, {details}"


def _describe_processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())} ({torch.backends.cpu.get_cpu_capability()})"
