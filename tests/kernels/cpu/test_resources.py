import threading

import torch

from hfi.kernels.cpu.resources import BufferPool, WorkerPool
from tests.support.engines import get_executor
from tests.support.images import create_image


def test_release_memory_frees_pooled_buffers(engine):
    expected, backend = engine.score(create_image()).score, get_executor(engine).backend
    assert backend.ops._buffers._free_blocks
    backend.release_memory()
    assert not backend.ops._buffers._free_blocks
    assert engine.score(create_image()).score == expected


def test_buffer_returns_to_pool_while_a_worker_thread_is_delayed():
    """A buffer that returned later would refill the pool after `release_memory`."""
    workers, buffers, resume = WorkerPool(2), BufferPool(), threading.Event()
    for _ in range(workers.thread_count):
        workers._pool.submit(resume.wait, 60)  # as on a loaded machine
    try:
        workers.run_tasks(lambda *_, array=buffers.allocate_array(16): array.fill(0), range(2))  # noqa: B008
        assert len(buffers._free_blocks) == 1
    finally:
        resume.set()


def test_buffer_pool_reuses_buffer_only_after_last_view_is_deleted():
    buffers = BufferPool()
    view = torch.from_numpy(buffers.allocate_array(4, 64)[1:])[1:]
    address = view.data_ptr() - 2 * 64 * 4
    other = buffers.allocate_array(4, 64)
    assert other.ctypes.data != address
    del view
    assert buffers.allocate_array(4, 64).ctypes.data == address
