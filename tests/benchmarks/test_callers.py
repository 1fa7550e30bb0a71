import threading
from itertools import count

import pytest

from hfi.benchmarks.callers import run_callers


def test_each_index_is_called_once_by_concurrent_callers():
    barrier = threading.Barrier(4, timeout=60)

    def wait_for_other_callers(index):
        barrier.wait()
        return index

    calls = run_callers(wait_for_other_callers, range(12), 4)
    assert sorted(index for index, _ in calls) == list(range(12))


def test_exception_stops_every_caller():
    with pytest.raises(ZeroDivisionError):
        run_callers(lambda index: 1 / (index - 20), count(), 4)
