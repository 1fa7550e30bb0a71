"""Runs batches on a GPU asynchronously, as CUDA graphs."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hfi.backends.base import Backend
from hfi.runtime.runner import BatchFunction, Launch, PauseFunction, Runner

_capture_lock = threading.Lock()  # torch supports one capture at a time in a process


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Tensor


class _CudaLaunch(NamedTuple):
    output: Tensor  # in pinned host memory; valid after `end_event`
    start_event: torch.cuda.Event
    end_event: torch.cuda.Event

    def is_done(self) -> bool:
        return bool(self.end_event.query())

    def wait_for_output(self) -> NDArray[Any]:
        self.end_event.synchronize()
        return np.array(self.output.numpy())

    def get_seconds(self) -> float:
        return float(self.start_event.elapsed_time(self.end_event)) / 1000


class CudaRunner(Runner):
    """One upload, one graph launch and one download for each batch. None of them blocks.

    The upload has its own stream, so it overlaps the previous batch. torch's pinned allocator
    reuses a buffer only after the copies that use it have finished.
    """

    def __init__(
        self,
        function: BatchFunction,
        batch_size: int,
        backend: Backend,
        pause_decoding: PauseFunction,
        side: int,
        graph_pool: Any,
    ):
        super().__init__(function, batch_size, backend, pause_decoding)
        self._graph_pool = graph_pool  # shared: each graph's output is read before the next runs
        self._graphs: dict[int, _CapturedGraph] = {}
        assert backend.upload_stream is not None
        self._upload_stream = backend.upload_stream
        with torch.cuda.stream(backend.stream):
            shape = batch_size, side, side, 3
            self._pixels = torch.zeros(shape, dtype=torch.uint8, device=backend.device)

    def get_warmup_batch_sizes(self) -> list[int]:
        # Largest first: the smaller graphs then fit in the memory that it left in the pool.
        return list_batch_buckets(self.batch_size)[::-1]

    def _launch_batch(self, crops: Sequence[Tensor]) -> Launch:
        device, stream, crop_count = self._backend.device, self._backend.stream, len(crops)
        assert stream is not None
        with torch.cuda.device(device), torch.cuda.stream(stream):
            uploaded = self._upload_crops(crops)
            stream.wait_stream(self._upload_stream)
            uploaded.record_stream(stream)
            # A blocking event lets the waiting thread sleep, instead of spinning on a core.
            events = [torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2)]
            events[0].record()
            self._pixels[:crop_count] = uploaded
            # Padding rows hold stale pixels, which is safe because no stage mixes images.
            bucket = min(size for size in self.get_warmup_batch_sizes() if size >= crop_count)
            with torch.autocast("cuda", enabled=False):
                output = self._launch_graph(self._pixels[:bucket])[:crop_count]
            downloaded = torch.empty(output.shape, dtype=output.dtype, pin_memory=True)
            downloaded.copy_(output, non_blocking=True)
            events[1].record()
        return _CudaLaunch(downloaded, *events)

    def _upload_crops(self, crops: Sequence[Tensor]) -> Tensor:
        device = self._backend.device
        with torch.cuda.stream(self._upload_stream):
            if source_devices := {crop.device for crop in crops if crop.is_cuda}:
                for source_device in source_devices:  # on whose default stream they were cut
                    self._upload_stream.wait_stream(torch.cuda.default_stream(source_device))
                return torch.stack([crop.to(device, non_blocking=True) for crop in crops])
            staging = torch.empty((len(crops), *crops[0].shape), dtype=torch.uint8, pin_memory=True)
            return torch.stack(list(crops), out=staging).to(device, non_blocking=True)

    def _launch_graph(self, pixels: Tensor) -> Tensor:
        if self._graph_pool is None:
            return self._function(pixels)
        if len(pixels) not in self._graphs:
            with _capture_lock:
                self._graphs[len(pixels)] = self._capture_graph(pixels)
        captured = self._graphs[len(pixels)]
        captured.graph.replay()
        return captured.output

    def _capture_graph(self, pixels: Tensor) -> _CapturedGraph:
        self._function(pixels)  # compiling and autotuning cannot be captured
        graph, stream = torch.cuda.CUDAGraph(), self._backend.stream
        # thread_local: the other workers and the host program may continue to use the GPU.
        with torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"):
            return _CapturedGraph(graph, self._function(pixels))


def list_batch_buckets(max_batch_size: int) -> list[int]:
    """Return 1, 2, 3, 4, 6, 8, 12, ..., `max_batch_size`: few graphs, and under 1/3 padding."""
    buckets = {step << power for step in (1, 3) for power in range(max_batch_size.bit_length())}
    return sorted({max_batch_size, *(step for step in buckets if step < max_batch_size)})
