"""Feeds crops to a pipeline, in batches that fit in memory."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hfi.backends.base import Backend
from hfi.common.errors import BackendError, is_out_of_memory
from hfi.common.log import log

BatchFunction = Callable[[Tensor], Tensor]
# Returns a context in which the process's other large users of host memory are idle.
PauseFunction = Callable[[], AbstractContextManager[object]]
_BATCH_GROWTH_INTERVAL = 16  # successful batches before a halved batch size is doubled


class Launch(Protocol):
    """One network call, which may still be running."""

    def is_done(self) -> bool: ...
    def wait_for_output(self) -> NDArray[Any]: ...
    def get_seconds(self) -> float:
        """Return the device's time for the call, once it is done."""


class _CompletedLaunch(NamedTuple):
    output: NDArray[Any]
    seconds: float

    def is_done(self) -> bool:
        return True

    def wait_for_output(self) -> NDArray[Any]:
        return self.output

    def get_seconds(self) -> float:
        return self.seconds


class Runner:
    """Halves `batch_size` when out of memory, and restores it gradually. Not thread-safe."""

    def __init__(
        self,
        function: BatchFunction,
        batch_size: int,
        backend: Backend,
        pause_decoding: PauseFunction = nullcontext,
    ) -> None:
        self._pause_decoding = pause_decoding
        self._function, self._backend = function, backend
        self.batch_size = self.max_batch_size = batch_size
        self._success_count = 0  # batches since `batch_size` last changed

    def __call__(self, crops: Sequence[Tensor]) -> NDArray[Any]:
        return np.concatenate([launch.wait_for_output() for launch in self.launch_batches(crops)])

    @torch.inference_mode()
    def launch_batches(self, crops: Sequence[Tensor]) -> list[Launch]:
        launches, start = [], 0
        while start < len(crops):
            batch = crops[start : start + self.batch_size]
            result = self._try_batch(batch)
            if isinstance(result, str):
                self._backend.release_memory()
                with self._pause_decoding():  # an image codec may have held the memory
                    result = self._try_batch(batch)
            if not isinstance(result, str):
                launches.append(result)
                start += len(batch)
                self._grow_batch_size()
                continue
            self._backend.release_memory()
            if len(batch) == 1:
                raise BackendError(f"out of memory at batch_size=1: {result}")
            self.batch_size, self._success_count = len(batch) // 2, 0
            log.warning("out of memory: retrying with batch_size=%d", self.batch_size)
        return launches

    def _try_batch(self, crops: Sequence[Tensor]) -> Launch | str:
        """Return an out-of-memory error as its message: a traceback would keep tensors alive."""
        try:
            return self._launch_batch(crops)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return str(error)

    def _grow_batch_size(self) -> None:
        self._success_count += 1
        if self._success_count >= _BATCH_GROWTH_INTERVAL:
            self.batch_size, self._success_count = min(2 * self.batch_size, self.max_batch_size), 0

    def get_warmup_batch_sizes(self) -> list[int]:
        """Return the batch sizes whose first run is slow, in descending order."""
        return [1]

    def _launch_batch(self, crops: Sequence[Tensor]) -> Launch:
        pixels, start_time = torch.stack([crop.cpu() for crop in crops]), time.perf_counter()
        with torch.autocast("cpu", enabled=False):  # ignore the caller's autocast state
            output = self._function(pixels).numpy()
        return _CompletedLaunch(output, time.perf_counter() - start_time)
