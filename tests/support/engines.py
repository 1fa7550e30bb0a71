"""Access to an engine's devices."""

import threading
from contextlib import contextmanager
from unittest.mock import patch


def get_executor(engine, device_index=0):
    return engine._scheduler.workers[device_index].executor


@contextmanager
def block_network_calls(engine):
    """Block the worker on its next batch. The yielded event is set once it has taken that batch."""
    executor, has_batch, resume = get_executor(engine), threading.Event(), threading.Event()
    get_runner = executor.get_runner

    def get_runner_after_resume(*arguments):
        has_batch.set()
        resume.wait()
        return get_runner(*arguments)

    with patch.object(executor, "get_runner", get_runner_after_resume):
        try:
            yield has_batch
        finally:
            resume.set()


def count_queued_crops(engine):
    scheduler = engine._scheduler
    with scheduler._lock:
        return sum(len(q) for queues in scheduler._list_task_queues() for q in queues.values())


def count_computed_crops(engine):
    return sum(size * count for size, count in engine.get_stats().batch_size_counts.items())
