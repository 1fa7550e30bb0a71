"""The thread pool and the buffer pool of the CPU kernels."""

import math
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from functools import partial

import numpy as np

from hfi.kernels.cpu.simd import LANES, Floats


def allocate_aligned(length: int) -> Floats:
    """Allocate `length` zeros, aligned to a cache line."""
    block = np.zeros(length + LANES, np.float32)
    return block[-block.ctypes.data // 4 % LANES :][:length]


class BufferPool:
    """Reuses an array's memory once it is unreferenced. Page faults cost more than a layer."""

    def __init__(self) -> None:
        self._free_blocks: list[Floats] = []

    def allocate_array(self, *shape: int) -> Floats:
        length = math.prod(shape)
        # A small array must not occupy a large block: the next large array would need a new one.
        candidates = [
            (len(b), i) for i, b in enumerate(self._free_blocks) if length <= len(b) <= 4 * length
        ]
        rounded_length = 1 << (length - 1).bit_length()  # few sizes, so the pool is bounded
        block = (
            self._free_blocks.pop(min(candidates)[1])
            if candidates
            else allocate_aligned(rounded_length)
        )
        # Through a memoryview, so that views of the array keep the array alive, not its block.
        flat = np.frombuffer(block.data, np.float32, length)
        weakref.finalize(flat, self._free_blocks.append, block)
        return flat.reshape(shape)

    def release_memory(self) -> None:
        self._free_blocks.clear()


class WorkerPool:
    """Threads for kernels that release the GIL. No process-wide pool is configured or resized."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count, self.is_interrupted = thread_count, False
        self._pool = ThreadPoolExecutor(thread_count, thread_name_prefix="hfi-cpu")
        self._scratch = [allocate_aligned(0)] * thread_count

    def release_memory(self) -> None:
        self._scratch = [allocate_aligned(0)] * self.thread_count

    def run_tasks[Item](
        self,
        function: Callable[[Item, int, Floats], None],
        tasks: Iterable[Item],
        scratch_length: int = 0,
    ) -> None:
        """Call `function(task, worker_index, that worker's scratch array)` for every task."""
        if self.is_interrupted:
            raise CancelledError
        # The pool holds `drain_queue` until a thread next runs, even after a cancel. It must
        # reach `function` only through this list, or `function`'s arrays would outlive this call.
        calls = [partial(function, task) for task in tasks]
        queue = iter(calls)

        def drain_queue(worker_index: int) -> None:
            if len(self._scratch[worker_index]) < scratch_length:
                self._scratch[worker_index] = allocate_aligned(scratch_length)
            for call in queue:
                call(worker_index, self._scratch[worker_index])

        futures = [
            self._pool.submit(drain_queue, w) for w in range(1, min(self.thread_count, len(calls)))
        ]
        try:
            drain_queue(0)
        finally:
            calls.clear()  # after Ctrl-C, workers must finish before their scratch is reused
            futures = [future for future in futures if not future.cancel()]
            wait(futures)
        for future in futures:
            future.result()


def split_range(total: int, part_count: int, multiple: int = 1) -> list[tuple[int, int]]:
    """Split range(total) into at most `part_count` even ranges, as (start, length) pairs."""
    length = math.ceil(total / part_count / multiple) * multiple
    return [(start, min(length, total - start)) for start in range(0, total, length)]
