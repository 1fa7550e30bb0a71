"""The stages on the reference operations, and the torch backend on a CPU (Numba kernels)."""

import os
import shutil
import sysconfig
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hfi.backends.base import Backend, StageFunction
from hfi.models.stage import Stage
from hfi.models.storage import read_stage

if TYPE_CHECKING:
    from hfi.kernels.cpu.ops import CpuOps


class ReferenceBackend(Backend):
    """Runs the reference operations. It is slow, and the other backends are checked against it."""

    name = "plain"

    def _requires_fixed_size(self, stage: Stage) -> bool:
        return False

    def _create_stage_function(self, stage: Stage, size: int) -> StageFunction:
        return partial(stage.pack_weights(self.ops), self.ops)


class CpuBackend(ReferenceBackend):
    name = "torch"

    @cached_property
    def ops(self) -> "CpuOps":
        from hfi.kernels.cpu.ops import CpuOps

        return CpuOps()

    def interrupt(self) -> None:
        self.ops.interrupt()  # a call takes seconds, which would delay Ctrl-C

    def _create_stage_function(self, stage: Stage, size: int) -> StageFunction:
        # Pages that were read stay resident while their mapping is open, so copy from a new one.
        return super()._create_stage_function(read_stage(stage.file) if stage.file else stage, size)


def find_missing_triton_requirement() -> str | None:
    """Return what the torch backend lacks on a GPU. Triton compiles a C launcher at run time."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "a C compiler: install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h: install Python's headers (python3-dev)"
    if not find_spec("triton"):
        return "Triton: `pip install triton`"
    return None
