"""Times implementations in interleaved rounds, so that speed drift affects all of them equally."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hfi.benchmarks.latency import roofline, worker
from hfi.benchmarks.latency.case import BenchmarkCase
from hfi.benchmarks.latency.implementations import REFERENCE_NAME, Implementation
from hfi.benchmarks.latency.worker import Pixels, Worker
from hfi.common.log import log
from hfi.common.precision import PRECISIONS
from hfi.models.probes import create_probe_images


@dataclass
class Timing:
    """The measurements of one implementation. The field names are keys of bench.json."""

    name: str
    kind: str
    seconds: dict[int, list[float]] = field(default_factory=dict)  # per sample, by batch size
    # For the engine: requested batch size -> actual batch size, where that was smaller.
    split_into: dict[int, int] = field(default_factory=dict)
    scores: list[float] = field(default_factory=list)
    score_error: float | None = None
    cold_start: float | None = None  # seconds from a new process to its first score
    peak_bytes: int | None = None  # the process's on the CPU, the device's on a GPU
    failure: str | None = None

    def get_latency(self, quantile: float = 0.5) -> float:
        return float(np.quantile(self.seconds[min(self.seconds)], quantile))

    def get_best_latency(self) -> float:
        return min(float(np.median(seconds)) for seconds in self.seconds.values())


def run_case(
    case: BenchmarkCase,
    implementations: Sequence[Implementation],
    batch_sizes: Sequence[int],
    round_count: int,
) -> dict[str, Any]:
    pixels = create_probe_images(case.size, max(batch_sizes)).numpy()
    for implementation in implementations:  # so that no cold start includes an export
        with closing(Worker()) as process, suppress(Exception):  # _time_group reports it
            if implementation.kind in ("ours", "extra") or implementation.uses_plain_graph:
                process(_prepare_artifacts, implementation, case)
    result: dict[str, Any] = {"ceiling_flops": None, "sample_flops": None}
    result |= {"stage_seconds": {}, "kernel_seconds": {}, "algorithms": {}}
    with closing(Worker()) as process, _record_failure(Timing("profiling", "extra")):
        result["sample_flops"] = process(roofline.count_sample_flops, case)
        result["ceiling_flops"] = process(roofline.measure_peak_flops, case)
        result |= process(_profile_torch_backend, case, max(batch_sizes))
    timings: list[Timing] = []
    for group in group_implementations(implementations, on_gpu=case.device != "cpu"):
        if group[0].kind == "baseline":
            timings += _time_group(case, group, pixels, [1], 1)
        else:
            timings += _time_group(case, group, pixels, batch_sizes, round_count)
    reference = next((t.scores for t in timings if t.name == REFERENCE_NAME), None)
    for timing in timings:
        if reference and timing.scores and timing.kind in ("ours", "peer"):
            timing.score_error = float(np.abs(np.subtract(timing.scores, reference)).max())
    speedups = {
        f"{p.tolerance:g}": compute_speedup(timings, p.tolerance) for p in PRECISIONS.values()
    }
    speedup = speedups[f"{PRECISIONS[case.precision].tolerance:g}"]
    return result | {"timings": timings, "speed_up": speedup, "speed_up_within": speedups}


def group_implementations(
    implementations: Sequence[Implementation], on_gpu: bool
) -> list[list[Implementation]]:
    """Return the groups that stay loaded together and are interleaved. On a GPU, each is alone."""
    if on_gpu:
        return [[implementation] for implementation in implementations]
    compared = [item for item in implementations if item.kind in ("ours", "peer")]
    # The others are not part of any speedup, so they need no interleaving.
    isolated = [[item] for item in implementations if item not in compared]
    return [compared, *isolated] if compared else isolated


def compute_speedup(timings: Sequence[Timing], tolerance: float) -> dict[str, Any] | None:
    """Compare the fastest backend and peer within `tolerance`, each at its best batch size."""
    valid = [t for t in timings if not t.failure and t.score_error is not None]
    valid = sorted(
        (t for t in valid if (t.score_error or 0) <= tolerance), key=Timing.get_best_latency
    )
    ours, peer = (next((t for t in valid if t.kind == kind), None) for kind in ("ours", "peer"))
    if ours is None or peer is None:
        return None
    return {
        "ours": ours.name,
        "peer": peer.name,
        "ratio": peer.get_best_latency() / ours.get_best_latency(),
    }


def _prepare_artifacts(implementation: Implementation, case: BenchmarkCase) -> None:
    if implementation.kind == "peer":
        case.get_or_export_plain_graph()
    else:
        implementation.create_scorer(case)


def _profile_torch_backend(case: BenchmarkCase, batch_size: int) -> dict[str, Any]:
    profile = case.create_engine(verdict=False, backend="torch").profile(batch_size)
    details = {key: profile[key] for key in ("kernel_seconds", "algorithms")}
    return {"stage_seconds": profile["seconds"], **details}


def _time_group(
    case: BenchmarkCase,
    implementations: Sequence[Implementation],
    pixels: Pixels,
    batch_sizes: Sequence[int],
    round_count: int,
) -> list[Timing]:
    with ExitStack() as stack:
        entries = [
            (item, stack.enter_context(closing(Worker())), Timing(item.name, item.kind))
            for item in implementations
        ]
        for implementation, process, timing in entries:
            log.info("starting %s at %d px", implementation.name, case.size)
            with _record_failure(timing):
                initial_bytes, start_time = _get_used_device_bytes(case), time.perf_counter()
                timing.scores = process(
                    worker.start_implementation, implementation, case, pixels[: batch_sizes[0]]
                )
                timing.cold_start = time.perf_counter() - start_time
                # Warm-up. On the CPU, the first call already warmed up the first batch size.
                for batch_size in batch_sizes[1:] if case.device == "cpu" else [*batch_sizes] * 2:
                    process(worker.time_scoring, pixels[:batch_size])
                timing.peak_bytes = _get_used_device_bytes(case) - initial_bytes
        for round_index in range(round_count):
            log.info("round %d of %d", round_index + 1, round_count)
            for batch_size in batch_sizes:
                for implementation, process, timing in entries:
                    if timing.failure:
                        continue
                    with _record_failure(timing):
                        batch_seconds = process(worker.time_scoring, pixels[:batch_size])
                        seconds = batch_seconds * implementation.time_scale / batch_size
                        timing.seconds.setdefault(batch_size, []).append(seconds)
                        current_size = process(worker.get_current_batch_size)
                        if current_size and current_size < batch_size:
                            timing.split_into[batch_size] = current_size
                        if case.device == "cpu":
                            timing.peak_bytes = process(worker.get_peak_memory_bytes)
    return [timing for _, _, timing in entries]


def _get_used_device_bytes(case: BenchmarkCase) -> int:
    """Count all processes: torch's allocator statistics omit TensorRT and ONNX Runtime."""
    free, total = (0, 0) if case.device == "cpu" else torch.cuda.mem_get_info(case.device)
    return total - free


@contextmanager
def _record_failure(timing: Timing) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # report it in this row, and continue with the others
        timing.failure = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        log.error("%s failed: %s", timing.name, timing.failure)
