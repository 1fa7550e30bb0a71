"""Measures the CPU time of a function, and the part of it during which the GIL is held.

The profiling timer interrupts whichever thread is consuming CPU time, and a native signal handler
records whether that thread holds the GIL. A probe thread would instead alter the schedule that it
measures, and its result would depend on the machine's load.
"""

import ctypes
import signal
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba

_SAMPLE_INTERVAL_SECONDS = 0.001  # the kernel rounds it up to its tick, of at most 10 ms
_sample_counts = (ctypes.c_int64 * 2)()  # without the GIL, and with it


class CpuTime(NamedTuple):
    total_seconds: float  # of all threads
    gil_seconds: float


def measure_cpu_time(function: Callable[[], object]) -> CpuTime:
    """Call `function` once. It should run for seconds, since the GIL's share is sampled."""
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGPROF, _compile_signal_handler().ctypes)
    _sample_counts[:] = [0, 0]
    start_time = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, _SAMPLE_INTERVAL_SECONDS, _SAMPLE_INTERVAL_SECONDS)
    try:
        function()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    total_seconds = time.process_time() - start_time
    return CpuTime(total_seconds, total_seconds * _sample_counts[1] / max(sum(_sample_counts), 1))


@cache
def _compile_signal_handler() -> Any:
    """A Python handler would run later, on the main thread, and always with the GIL."""
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
    address = ctypes.addressof(_sample_counts)

    @numba.extending.intrinsic  # type: ignore[untyped-decorator]
    def increment_count(_: Any, index: Any) -> Any:
        def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
            one = context.get_constant(numba.int64, 1)
            counts = one.type(address).inttoptr(one.type.as_pointer())
            builder.atomic_rmw("add", builder.gep(counts, args), one, "monotonic")

        return numba.void(index), generate_code

    return numba.cfunc("void(intc)")(lambda _: increment_count(holds_gil()))
