"""A process per implementation, which isolates its memory, threads, cold start and crashes."""

import resource
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hfi.benchmarks.latency.case import BenchmarkCase, Scorer
from hfi.benchmarks.latency.implementations import REFERENCE_NAME, EngineScorer, Implementation

Pixels = NDArray[np.uint8]
_scorer: Scorer  # in the worker process


class Worker:
    def __init__(self) -> None:
        self._process = ProcessPoolExecutor(
            1, get_context("spawn"), warnings.simplefilter, ("ignore",)
        )

    def __call__[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return self._process.submit(function, *arguments).result()

    def close(self) -> None:
        self._process.shutdown()


def start_implementation(
    implementation: Implementation, case: BenchmarkCase, pixels: Pixels
) -> list[float]:
    """Create the scorer, and return its first scores."""
    global _scorer
    if case.device != "cpu":
        torch.cuda.set_device(case.device)
        torch.cuda.set_stream(torch.cuda.Stream())  # TensorRT is slower on the default stream
        torch.backends.cudnn.benchmark = True
    _scorer = implementation.create_scorer(case)
    # The reference scores need true FP32. Its timed runs keep torch's default, as the paper's did.
    torch.backends.cudnn.allow_tf32 = implementation.name != REFERENCE_NAME
    scores = [float(score) for score in _scorer(pixels)]
    torch.backends.cudnn.allow_tf32 = True
    return scores


def time_scoring(pixels: Pixels) -> float:
    start_time = time.perf_counter()
    _scorer(pixels)
    return time.perf_counter() - start_time


def get_current_batch_size() -> int | None:
    """Return the engine's current maximum batch size, or None for another implementation."""
    return _scorer.engine.current_batch if isinstance(_scorer, EngineScorer) else None


def get_peak_memory_bytes() -> int:
    """Return the peak resident set size of this process."""
    if sys.platform == "linux":  # getrusage would count the parent's peak, which survives exec
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
