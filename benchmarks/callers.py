"""A closed-loop load generator: each caller starts its next call when its last one returns."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed


def run_callers[Outcome](
    call: Callable[[int], Outcome], indices: Iterable[int], caller_count: int
) -> list[tuple[Outcome, float]]:
    """Run `call` once for each index, on `caller_count` threads. An exception stops all of them.

    Returns:
        Each call's outcome and its duration in seconds, in order of completion.
    """
    iterator, iterator_lock, stop_event = iter(indices), threading.Lock(), threading.Event()
    timed_outcomes: list[tuple[Outcome, float]] = []

    def get_next_index() -> int | None:
        with iterator_lock:
            return None if stop_event.is_set() else next(iterator, None)

    def run_caller() -> None:
        while (index := get_next_index()) is not None:
            start_time = time.perf_counter()
            outcome = call(index)
            timed_outcomes.append((outcome, time.perf_counter() - start_time))

    with ThreadPoolExecutor(caller_count) as pool:
        try:
            for future in as_completed([pool.submit(run_caller) for _ in range(caller_count)]):
                future.result()
        finally:
            stop_event.set()
    return timed_outcomes
