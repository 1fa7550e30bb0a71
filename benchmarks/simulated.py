"""A backend that sleeps for as long as an H200 would compute, to measure the host without a GPU."""

import math
import threading
import time
import zlib
from collections.abc import Callable
from functools import cached_property, partial
from statistics import NormalDist
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from hfi.backends.base import Backend, StageFunction
from hfi.backends.batch_policy import compute_max_batch_size
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP16, FP32
from hfi.kernels.filters import View, get_view_margin
from hfi.kernels.ops import Ops
from hfi.models.stage import Stage

PASS_SECONDS = 0.47e-3  # one 128 px view through one autoencoder and the distance
CALL_SECONDS = 1e-3
_PASS_PIXELS = 128**2
_LOG_DISTANCE = NormalDist(math.log(0.03), 0.028)  # over the views of a real image
_SAMPLES_PER_AXIS = 8  # of the pixels that determine a distance
_HASH_COUNT = 2**32


class SimulatedBackend(Backend):
    """One simulated GPU. Pass `Engine(backend=[SimulatedBackend(), ...])` one for each device.

    A distance is a pseudorandom function of the crop, the view and the autoencoder, so scores and
    verdicts are repeatable but meaningless. No image is reconstructed: `search`, heatmaps and the
    self-check do not work.

    Args:
        slowdown: Multiplies every duration. With 0, the backend never sleeps.
        max_batch_size: The maximum number of views in one call. None is a GPU's in FP16.

    Attributes:
        busy_seconds: The simulated duration of all calls so far, without the host's delays.
    """

    name = "simulated"
    # Shared by all instances, because tracing a stage is slow.
    _gpu_batch_sizes: ClassVar[dict[tuple[str, int], int]] = {}

    def __init__(self, slowdown: float = 1, max_batch_size: int | None = None) -> None:
        if not 0 <= slowdown < math.inf:
            raise ValueError(f"slowdown must be finite and at least 0; got {slowdown!r}")
        super().__init__(ArtifactStore(), torch.device("cpu"), FP32)
        self.slowdown, self.busy_seconds = slowdown, 0.0
        self._max_batch_size = max_batch_size
        self._queue_end_time, self._queue_lock = 0.0, threading.Lock()

    @cached_property
    def ops(self) -> Ops:
        return _HashingOps(partial(self._enqueue_work, CALL_SECONDS))

    def get_max_batch_size(self, stage: Stage, size: int) -> int:
        if self._max_batch_size is not None:
            return self._max_batch_size
        if (stage.name, size) not in self._gpu_batch_sizes:
            self._gpu_batch_sizes[stage.name, size] = compute_max_batch_size(stage, size, FP16)
        return self._gpu_batch_sizes[stage.name, size]

    def _requires_fixed_size(self, stage: Stage) -> bool:
        return True  # a hash does not show the size of its image

    def _create_stage_function(self, stage: Stage, size: int) -> StageFunction:
        """The decoder turns hashes into distances. The other stages forward their last input."""
        if stage.role == "decoder":
            return partial(self._simulate_passes, size, zlib.crc32(stage.name.encode()) | 1)
        if stage.role == "distance":
            return lambda *features: (features[-1].view(-1),)
        output_count = len(stage.get_output_names())
        return lambda *inputs: inputs[-1:] * output_count

    def _simulate_passes(self, size: int, multiplier: int, hashes: Tensor) -> tuple[Tensor]:
        end_time = self._enqueue_work(len(hashes) * PASS_SECONDS * size**2 / _PASS_PIXELS)
        distances = [
            math.exp(_LOG_DISTANCE.inv_cdf((value * multiplier % _HASH_COUNT + 0.5) / _HASH_COUNT))
            for value in hashes.numpy().ravel().tolist()
        ]
        output = torch.from_numpy(np.array(distances, np.float32).reshape(hashes.shape))
        if (remaining_seconds := end_time - time.perf_counter()) > 0:
            time.sleep(remaining_seconds)
        return (output,)

    def _enqueue_work(self, seconds: float) -> float:
        """Return the time at which the work ends. As on a CUDA stream, it follows earlier work."""
        with self._queue_lock:
            start_time = max(self._queue_end_time, time.perf_counter())
            self._queue_end_time = start_time + self.slowdown * seconds
            self.busy_seconds += self.slowdown * seconds
            return self._queue_end_time


class _HashingOps(Ops):
    def __init__(self, start_call: Callable[[], object]) -> None:
        super().__init__()
        self._start_call = start_call

    def compute_views(self, pixels: Tensor, views: tuple[View, ...]) -> Tensor:
        """Return int64 (V * N, 1, 1, 1): a hash in place of each view's image."""
        self._start_call()
        size = pixels.shape[1] - get_view_margin(views)
        step = size // _SAMPLES_PER_AXIS
        samples = [crop.tobytes() for crop in pixels.numpy()[:, :size:step, :size:step]]
        seeds = [zlib.crc32(str(view).encode()) for view in views]
        hashes = [zlib.crc32(sample, seed) for seed in seeds for sample in samples]
        return torch.from_numpy(np.array(hashes, np.int64).reshape(-1, 1, 1, 1))
