import pytest

from hfi import BackendError
from hfi.runtime import self_check
from hfi.runtime.runner import Runner
from tests.support.engines import get_executor


def test_self_check_compares_every_row_of_a_full_batch(engine):
    executor, job = get_executor(engine), engine._detector.jobs[0]
    batch_sizes = []

    class LastRowErrorRunner(Runner):
        def get_warmup_batch_sizes(self):
            return [4, 2, 1]

        def __call__(self, crops):
            batch_sizes.append(len(crops))
            distances = executor.get_runner(job)(crops)
            distances[3:] *= 1.1
            return distances

    with pytest.raises(BackendError, match=r"batch_size=4\)"):
        self_check.check_backend(executor.backend, job, LastRowErrorRunner(None, 4, None))
    assert batch_sizes == [4]


def test_self_check_rejects_inaccurate_backend(make_engine):
    engine = make_engine()
    executor, job = get_executor(engine), engine._detector.jobs[0]
    assert executor.run_self_check(job) < 1e-5
    executor.backend.load_stage(job.distance.stages[1], 64).func.weights[0].mul_(1.01)
    with pytest.raises(BackendError, match=r"self-check failed: error .* exceeds tolerance"):
        executor.run_self_check(job)
