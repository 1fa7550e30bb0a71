"""The interface that every backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from hfi.backends.batch_policy import compute_max_batch_size
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import Precision
from hfi.kernels.ops import Ops
from hfi.models.model import Model
from hfi.models.stage import Stage

StageFunction = Callable[..., tuple[Tensor, ...]]


class Backend(ABC):
    """Functions take and return tensors on `device`, and queue their work on the current stream."""

    name: ClassVar[str]
    supports_cuda_graphs: ClassVar[bool] = True  # whether that work can be recorded in a CUDA graph

    def __init__(self, store: ArtifactStore, device: torch.device, precision: Precision) -> None:
        self.store, self.device, self.precision = store, device, precision
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.upload_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._stage_functions: dict[tuple[str, int | None], StageFunction] = {}
        self._max_batch_sizes: dict[tuple[str, int], int] = {}

    @cached_property
    def ops(self) -> Ops:
        """The operations for the work outside the stages, such as computing the views."""
        return Ops(self.device, self.precision.dtype)

    def get_max_batch_size(self, stage: Stage, size: int) -> int:
        """Return the maximum number of images in one call of `stage`."""
        if self.device.type != "cuda":
            return max(512**2 // size**2, 1)  # a CPU gains nothing from larger calls
        if (stage.name, size) not in self._max_batch_sizes:
            self._max_batch_sizes[stage.name, size] = self._compute_max_batch_size(stage, size)
        return self._max_batch_sizes[stage.name, size]

    def prepare_models(self, autoencoders: Sequence[Model], distance: Model, size: int) -> None:  # noqa: B027
        """Called before the stages of these models are loaded, to run together at `size`."""

    def list_algorithms(self, stage: Stage, size: int, batch_size: int) -> dict[str, str]:
        """The algorithm that the autotuner chose for each layer, if this backend has one."""
        return {}

    def load_stage(self, stage: Stage, size: int) -> StageFunction:
        key = stage.name, size if self._requires_fixed_size(stage) else None
        if key not in self._stage_functions:
            self._stage_functions[key] = self._create_stage_function(stage, size)
        return self._stage_functions[key]

    def release_memory(self) -> None:
        """Free cached memory, after an out-of-memory error."""
        self.ops.release_memory()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def interrupt(self) -> None:  # noqa: B027
        """Called from another thread when the engine closes: a long call may raise to end early."""

    def _compute_max_batch_size(self, stage: Stage, size: int) -> int:
        return compute_max_batch_size(stage, size, self.precision, self.device)

    def _requires_fixed_size(self, stage: Stage) -> bool:
        return not stage.supports_dynamic_size

    @abstractmethod
    def _create_stage_function(self, stage: Stage, size: int) -> StageFunction: ...
