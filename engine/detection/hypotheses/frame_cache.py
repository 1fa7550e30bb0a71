"""Shares a measurement of a frame between the autoencoders of an ensemble."""

from collections.abc import Callable
from functools import wraps
from weakref import WeakKeyDictionary

from hfi.detection.hypotheses.frame import Frame


def cache_by_frame[T](function: Callable[[Frame], T]) -> Callable[[Frame], T]:
    """Keep each result as long as its frame is alive. A result must not refer to its frame."""
    results: WeakKeyDictionary[Frame, T] = WeakKeyDictionary()

    @wraps(function)
    def get_or_compute(frame: Frame) -> T:
        if frame not in results:
            results[frame] = function(frame)
        return results[frame]

    return get_or_compute
