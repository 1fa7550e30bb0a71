import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from hfi import BackendError
from hfi.inputs import memory_budget
from hfi.runtime.cuda_runner import list_batch_buckets
from hfi.runtime.runner import Runner


@pytest.mark.parametrize(
    "out_of_memory_error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        MemoryError(),
        RuntimeError("can't allocate memory"),
    ],
)
def test_runner_halves_batch_size_when_out_of_memory_and_restores_it(out_of_memory_error):
    """The error is simulated; `test_gpu.py` covers a real one."""
    capacity, released = [3], []

    def compute_batch(pixels):
        if len(pixels) > capacity[0]:
            raise out_of_memory_error
        return pixels.float()

    runner = Runner(compute_batch, 8, SimpleNamespace(release_memory=lambda: released.append(1)))
    crops = list(torch.arange(11))
    assert runner(crops).tolist() == list(range(11))
    assert (runner.batch_size, len(released)) == (2, 4)
    capacity[0] = 0
    with pytest.raises(BackendError, match="out of memory at batch_size=1"):
        runner(crops)
    capacity[0] = 8
    runner(crops * 20)
    assert runner.batch_size == 8


def test_runner_retries_after_image_decoding_frees_memory():
    def compute_batch(pixels):
        if not decoded.is_set():
            failed.set()
            raise MemoryError
        return pixels.float()

    decoded, failed = threading.Event(), threading.Event()
    runner = Runner(
        compute_batch, 1, SimpleNamespace(release_memory=lambda: None), memory_budget.pause_decoding
    )
    with ThreadPoolExecutor(1) as pool, memory_budget.reserve_bytes(1):
        result = pool.submit(runner, [torch.tensor(7)])
        assert failed.wait(60)
        decoded.set()
    assert result.result().tolist() == [7]


def test_batch_buckets_are_geometric_and_end_at_the_maximum():
    assert [list_batch_buckets(n) for n in (1, 8, 21)] == [
        [1],
        [1, 2, 3, 4, 6, 8],
        [1, 2, 3, 4, 6, 8, 12, 16, 21],
    ]
