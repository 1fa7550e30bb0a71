"""Times one engine as a service uses it: concurrent callers, each with one image at a time."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import psutil

from hfi import Engine, Result
from hfi.benchmarks.callers import run_callers
from hfi.common.log import log

_RSS_SAMPLE_COUNT = 10  # in each round


@dataclass
class LoadTiming:
    """The totals of all rounds at one concurrency. The field names are keys of concurrency.json."""

    caller_count: int | None  # None for one call of all the images
    seconds: float = 0
    busy_seconds: float = 0  # the mean over the devices
    image_count: int = 0  # that got a row
    error_count: int = 0  # of those rows
    canceled_count: int = 0
    batch_size_counts: dict[int, int] = field(default_factory=dict)  # as in `EngineStats`
    latencies: list[float] = field(default_factory=list)  # seconds, of the completed calls
    rss_bytes: list[int] = field(default_factory=list)  # of the process, at equal call intervals

    def get_latency(self, quantile: float) -> float:
        return float(np.quantile(self.latencies or np.nan, quantile))

    def get_mean_batch_size(self) -> float:
        sizes = list(Counter(self.batch_size_counts).elements())
        return float(np.mean(sizes or np.nan))

    def get_throughput(self) -> float:
        return self.image_count / self.seconds


def measure_load(
    engine: Engine,
    images: Sequence[Any],
    caller_counts: Sequence[int],
    round_count: int,
    get_busy_seconds: Callable[[], float],
    cancel_probability: float = 0,
) -> list[LoadTiming]:
    """Score `images` at each concurrency and, if no call is canceled, in one call for comparison.

    The rounds are interleaved, so that speed drift affects every concurrency equally.
    `get_busy_seconds` returns the mean time that a device has computed since startup.
    """
    engine.warm_up()
    engine.score(images[: engine.batch_size], on_error="report")  # loads codecs, starts threads
    start_time = time.perf_counter()
    engine.score(images[0], on_error="report")
    scorer = _CancelingScorer(engine, cancel_probability, time.perf_counter() - start_time)
    timings = [] if cancel_probability else [LoadTiming(None)]
    timings += map(LoadTiming, caller_counts)
    for round_index in range(round_count):
        log.info("round %d of %d", round_index + 1, round_count)
        for timing in timings:
            initial_counts = engine.get_stats().batch_size_counts
            initial_busy_seconds, start_time = get_busy_seconds(), time.perf_counter()
            _run_round(scorer, images, timing)
            timing.seconds += time.perf_counter() - start_time
            timing.busy_seconds += get_busy_seconds() - initial_busy_seconds
            counts = Counter(engine.get_stats().batch_size_counts) - Counter(initial_counts)
            timing.batch_size_counts = dict(counts + Counter(timing.batch_size_counts))
    return timings


@dataclass
class _CancelingScorer:
    """Gives a random share of calls a deadline, uniform between 0 and the latest latency."""

    engine: Engine
    cancel_probability: float
    latest_latency: float
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def __call__(self, batch: Any) -> Result | None:
        """Return None if the call was canceled: by `timeout`, or as an asyncio task."""
        start_time = time.perf_counter()
        if self.rng.random() >= self.cancel_probability:
            result = self.engine.score(batch, on_error="report")
            self.latest_latency = time.perf_counter() - start_time
            return result
        timeout = self.rng.uniform(0, self.latest_latency)
        try:
            if self.rng.random() < 0.5:
                return self.engine.score(batch, on_error="report", timeout=timeout)
            scoring = self.engine.score_async(batch, on_error="report")
            return asyncio.run(asyncio.wait_for(scoring, timeout))
        except TimeoutError:
            return None


def _run_round(scorer: _CancelingScorer, images: Sequence[Any], timing: LoadTiming) -> None:
    batches = images if timing.caller_count else [images]
    rss_interval, process = max(len(batches) // _RSS_SAMPLE_COUNT, 1), psutil.Process()

    def count_errors(index: int) -> int | None:
        """Score one batch. It keeps no row, so that any growth in memory is the engine's."""
        result = scorer(batches[index])
        if (index + 1) % rss_interval == 0:
            timing.rss_bytes.append(process.memory_info().rss)
        return None if result is None else sum(map(bool, result.error))

    calls = run_callers(count_errors, range(len(batches)), timing.caller_count or 1)
    for error_count, latency in calls:
        if error_count is None:
            timing.canceled_count += 1
        else:
            timing.latencies.append(latency)
            timing.image_count += len(images) // len(batches)
            timing.error_count += error_count
