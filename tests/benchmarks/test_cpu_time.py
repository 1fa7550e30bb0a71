import hashlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hfi.benchmarks.cpu_time import measure_cpu_time


def consume_cpu_time(function, seconds):
    end_time = time.thread_time() + seconds
    while time.thread_time() < end_time:
        function()


@pytest.mark.slow
@pytest.mark.parametrize("gil_fraction", [0, 0.25, 1])
def test_measure_cpu_time_finds_gil_fraction_of_known_load(gil_fraction):
    data = bytes(1 << 20)
    with ThreadPoolExecutor(2) as pool:
        functions = lambda: sum(range(10_000)), lambda: hashlib.sha256(data)  # hashlib releases it
        durations = gil_fraction, 1 - gil_fraction
        result = measure_cpu_time(lambda: list(pool.map(consume_cpu_time, functions, durations)))
    assert result.gil_seconds / result.total_seconds == pytest.approx(gil_fraction, abs=0.1)
