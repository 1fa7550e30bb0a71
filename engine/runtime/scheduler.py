"""Continuous batching: the crops of all callers and all images fill each network call.

    callers -> waiting tasks -> admitted tasks <-> host pool: one step of a procedure
                                               <-> device workers: one batch of crops

A free worker takes whatever is queued, so a lone caller never waits for a batch to fill, and
batches grow with the load.
"""

import heapq
import math
import os
import threading
from bisect import insort
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hfi.common.cores import count_usable_cores
from hfi.common.errors import HfiError
from hfi.runtime.cache import DistanceCache
from hfi.runtime.executor import Executor
from hfi.runtime.procedures import Procedure
from hfi.runtime.task import Batch, CropQueues, Task, convert_crop
from hfi.runtime.worker import DeviceWorker

_MIN_HOST_THREAD_COUNT = 2  # so that one slow decode does not stop all other callers


@dataclass(frozen=True)
class EngineStats:
    """The result of `Engine.get_stats`. Counts and times are totals since the engine's start."""

    queue_length: int  # images that were submitted and have no row yet
    batch_size_counts: dict[int, int]  # crops in a network call -> the number of such calls
    device_seconds: tuple[float, ...]  # in network calls, for each of `Engine.devices`


class Scheduler:
    """Runs procedures on a pool of host threads, and their requests on the devices. Thread-safe.

    An idle thread holds no reference to the scheduler, so an unused one is garbage-collected.

    Args:
        executors: One for each device.
        batch_size: The number of tasks that fill a network call.
        cache: Answers the requests for distances that it has stored.

    Attributes:
        max_call_tasks: The number of tasks with which one call keeps all devices and cores busy.
            Twice as many are admitted, so one call never fills the queue.
    """

    def __init__(
        self, executors: Sequence[Executor], batch_size: int, cache: DistanceCache | None = None
    ) -> None:
        thread_count = max(count_usable_cores(), _MIN_HOST_THREAD_COUNT)
        running_count = batch_size * len(executors)
        self.max_call_tasks = running_count + max(running_count, thread_count)
        self.cache, self._process_id = cache, os.getpid()
        self.workers = [DeviceWorker(executor, self) for executor in executors]
        self._host_pool = ThreadPoolExecutor(thread_count, thread_name_prefix="hfi-host")
        self._virtual_time, self._sequence_numbers = 0, count()

        self._lock = threading.RLock()  # reentrant: garbage collection can close a call under it
        self._is_closed = False
        # Both lists are sorted by priority. A waiting task holds only its caller's input.
        self._waiting_tasks: list[Task[Any]] = []
        self._admitted_tasks: list[Task[Any]] = []
        self._ready_tasks: list[Task[Any]] = []  # a heap, of those whose next step can run
        self._idle_workers = self.workers[::-1]
        self._batch_size_counts: Counter[int] = Counter()

    def submit_task[T](self, procedure: Procedure[T], call_task_count: int = 0) -> Task[T]:
        """Queue `procedure` without blocking. Canceling the task drops its unstarted work.

        This is fair queueing: a task runs `call_task_count` turns after the oldest one, where
        `call_task_count` is the number of unfinished tasks of the same call. So a small call
        overtakes a large one, and no task starves.
        """
        task = Task(procedure if self.cache is None else self.cache.wrap_procedure(procedure))
        task.add_done_callback(self._remove_task)
        with self._lock:
            self._require_open()
            if self._admitted_tasks:
                self._virtual_time = max(self._virtual_time, self._admitted_tasks[0].priority[0])
            task.priority = self._virtual_time + 1 + call_task_count, next(self._sequence_numbers)
            insort(self._waiting_tasks, task)
            self._admit_tasks()
        return task

    def run_procedure[T](self, procedure: Procedure[T]) -> T:
        task = self.submit_task(procedure)
        try:
            return task.result()
        finally:
            task.cancel()

    def run_on_devices[T](
        self, function: Callable[[Executor], T], device_count: int | None = None
    ) -> list[T]:
        """Call `function` on each worker's thread in turn, between two of its batches."""
        results = []
        for worker in self.workers[:device_count]:
            with self._lock:
                self._require_open()
                future = worker.submit_function(function)
            results.append(future.result())
        return results

    def get_stats(self) -> EngineStats:
        with self._lock:
            return EngineStats(
                len(self._waiting_tasks) + len(self._admitted_tasks),
                dict(sorted(self._batch_size_counts.items())),
                tuple(worker.device_seconds for worker in self.workers),
            )

    def require_same_process(self) -> None:
        """A forked process has none of the threads, and can inherit a lock that is held."""
        if self.is_forked():
            raise HfiError(
                f"the engine was created in process {self._process_id} and cannot be used after a "
                f"fork, in process {os.getpid()}; create the Engine in the child process"
            )

    def is_forked(self) -> bool:
        return os.getpid() != self._process_id

    def close(self) -> None:
        """Fail all unfinished tasks, and wait for the running steps and network calls."""
        self._fail_all_tasks()
        for worker in self.workers:
            worker.close()
        self._host_pool.shutdown()
        if self.cache is not None:
            self.cache.close()

    def take_batch(self, worker: DeviceWorker) -> Batch | None:
        """Dequeue the most urgent crop, with as many others of its operation as fit in a call."""
        with self._lock:
            task_queues = self._list_task_queues()
            if not task_queues:
                if not worker.has_launched_batches():
                    self._idle_workers.append(worker)
                return None
            batch = Batch(operation := next(iter(task_queues[0])), [])
            task_queues = [queues for queues in task_queues if operation in queues]
            # Leave an equal share for each idle device.
            queued_count = sum(len(queues[operation]) for queues in task_queues)
            share = math.ceil(queued_count / (1 + len(self._idle_workers)))
            batch_size = min(share, worker.executor.get_batch_size(operation))
            for queues in task_queues:
                queue = queues[operation]
                while queue and len(batch.crops) < batch_size:
                    batch.crops.append(queue.popleft())
                if queue:
                    break
                del queues[operation]
            self._wake_worker()
            return batch

    def complete_batch(self, batch: Batch, outputs: Sequence[NDArray[Any]]) -> None:
        """`outputs` has one array for each network call: several after an out-of-memory error."""
        with self._lock:
            self._batch_size_counts.update(map(len, outputs))
            rows = (row for output in outputs for row in output)
            for crop, row in zip(batch.crops, rows, strict=True):
                crop.outputs[crop.output_index] = row
                crop.task.missing_output_count -= 1
                if crop.task.missing_output_count == 0:
                    self._schedule_step(crop.task)

    def fail_tasks(self, tasks: Iterable[Task[Any]], error: BaseException) -> None:
        for task in tasks:
            self._remove_task(task)
            with suppress(InvalidStateError):  # it has already ended
                task.set_exception(error)

    def _require_open(self) -> None:
        if self._is_closed:
            raise create_closed_error()

    def _fail_all_tasks(self) -> None:
        with self._lock:
            self._is_closed = True
            tasks = self._waiting_tasks + self._admitted_tasks
        for task in tasks:
            self.fail_tasks([task], create_closed_error())

    def _admit_tasks(self) -> None:
        while self._waiting_tasks and len(self._admitted_tasks) < 2 * self.max_call_tasks:
            insort(self._admitted_tasks, task := self._waiting_tasks.pop(0))
            self._schedule_step(task)

    def _schedule_step(self, task: Task[Any]) -> None:
        if not self._is_closed:
            heapq.heappush(self._ready_tasks, task)
            self.submit_to_pool(self._host_pool, self._run_next_step)

    def _list_task_queues(self) -> list[CropQueues]:
        """Return the nonempty queues by priority. They stay valid if their tasks are removed."""
        return [queues for task in self._admitted_tasks.copy() if (queues := task.queued_crops)]

    def _wake_worker(self) -> None:
        if self._idle_workers and self._list_task_queues():
            self._idle_workers.pop().schedule_step()

    def submit_to_pool(self, pool: ThreadPoolExecutor, function: Callable[[], None]) -> None:
        try:
            pool.submit(function)
        except RuntimeError:  # the pool is shut down, as when Python exits
            self._fail_all_tasks()

    def _run_next_step(self) -> None:
        """Advance the most urgent ready procedure to its next requests, or to its result."""
        with self._lock:
            task = heapq.heappop(self._ready_tasks)
            procedure, outputs = task.procedure, task.outputs
        if procedure is None:
            return
        try:
            responses = [np.array(rows) for rows in outputs]
            requests = procedure.send(responses) if responses else next(procedure)
            crops = [[convert_crop(crop) for crop in request.crops] for request in requests]
            assert min(map(len, crops)) > 0, "a request without crops would never complete"
        except StopIteration as stop:
            self._remove_task(task)  # before the caller resumes and reads the queue length
            with suppress(InvalidStateError):
                task.set_result(stop.value)
            return
        except BaseException as error:
            self.fail_tasks([task], error)
            return
        with self._lock:
            if task.procedure is not None:
                task.enqueue_crops(requests, crops)
                self._wake_worker()
        _complete_first_step(task)

    def _remove_task(self, task: Any) -> None:
        """Free the task's pixels and its slot in the queue. It is idempotent."""
        with self._lock:
            if (procedure := task.procedure) is None:
                return
            task.procedure, task.queued_crops, task.outputs = None, {}, []
            is_admitted = task in self._admitted_tasks
            (self._admitted_tasks if is_admitted else self._waiting_tasks).remove(task)
            self._admit_tasks()
        del procedure  # its images are freed outside the lock
        _complete_first_step(task)


def create_closed_error() -> HfiError:
    return HfiError("the engine is closed; create a new Engine")


def _complete_first_step(task: Task[Any]) -> None:
    if not task.first_step.done():
        with suppress(InvalidStateError):
            task.first_step.set_result(None)
