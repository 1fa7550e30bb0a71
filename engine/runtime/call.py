"""One call of the engine: submits a bounded number of tasks, and returns their results in order."""

import asyncio
import contextvars
import math
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable
from concurrent.futures import Future
from contextlib import closing
from typing import Any, NamedTuple

import torch

from hfi.runtime.procedures import Procedure
from hfi.runtime.scheduler import Scheduler
from hfi.runtime.task import Task

_JOIN_TIMEOUT_SECONDS = 1.0


class Submission[T](NamedTuple):
    procedure: Procedure[T]  # its result is not None
    blocks_source: bool  # whether reading the next item could overwrite or close this one


class Call[T]:
    """Closing one of its generators cancels the unfinished tasks.

    If the source raises, the results of its earlier items are yielded first.
    """

    def __init__(self, scheduler: Scheduler, source: Iterable[Submission[T]]) -> None:
        self._scheduler, self._source = scheduler, iter(source)
        self._tasks: deque[Task[T]] = deque()  # whose results have not been yielded
        self._is_closed = False

    def iterate_results(self, timeout: float | None = None) -> Generator[T]:
        """Read the source on the calling thread. `timeout` is for all results together."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with closing(self._iterate_futures()) as futures:
            for future in futures:
                try:
                    future.exception(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
                except TimeoutError:
                    raise TimeoutError(f"scoring exceeded timeout={timeout} seconds") from None
                if (result := future.result()) is not None:
                    yield result

    async def iterate_results_async(self) -> AsyncGenerator[T]:
        with closing(self._iterate_futures()) as futures:
            for future in futures:
                if (result := await asyncio.wrap_future(future)) is not None:
                    yield result

    def iterate_live_results(self) -> Generator[T]:
        """Read the source on its own thread, so that waiting for an item delays no result."""
        free_slots = threading.Semaphore(self._scheduler.max_call_tasks)
        submitted: queue.SimpleQueue[Task[T] | BaseException] = queue.SimpleQueue()
        # The source's device arrays must be read in the order of the caller's CUDA stream.
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

        def read_source() -> None:
            try:
                if stream is not None:
                    torch.cuda.set_stream(stream)
                while free_slots.acquire() and not self._is_closed:
                    task, blocks_source = self._submit_next_task()
                    submitted.put(task)
                    if self._is_closed:
                        task.cancel()
                    if blocks_source:
                        task.first_step.result()
            except BaseException as error:  # including StopIteration
                submitted.put(error)

        self._scheduler.require_same_process()
        reader = threading.Thread(
            target=contextvars.copy_context().run, args=[read_source], daemon=True
        )
        reader.start()
        try:
            while isinstance(entry := submitted.get(), Task):
                yield entry.result()
                self._scheduler.require_same_process()
                self._tasks.popleft()
                free_slots.release()
            if not isinstance(entry, StopIteration):
                raise entry
        finally:
            self._cancel_tasks()
            free_slots.release()
            # torch aborts the process if a daemon thread frees a tensor while Python exits, so the
            # reader is joined unless its source blocks.
            if not sys.is_finalizing():
                reader.join(_JOIN_TIMEOUT_SECONDS)

    def _iterate_futures(self) -> Generator[Future[Any]]:
        """Yield each future that the caller must wait for: a task, or a task's first step."""
        final_exception: Exception | None = None
        try:
            while final_exception is None or self._tasks:
                self._scheduler.require_same_process()
                if final_exception or len(self._tasks) == self._scheduler.max_call_tasks:
                    yield self._tasks[0]
                    self._tasks.popleft()
                    continue
                try:
                    task, blocks_source = self._submit_next_task()
                except StopIteration:
                    final_exception = StopIteration()  # a traceback would make a reference cycle
                except Exception as error:
                    final_exception = error
                else:
                    if blocks_source:
                        yield task.first_step
            if not isinstance(final_exception, StopIteration):
                raise final_exception
        finally:
            self._cancel_tasks()

    def _submit_next_task(self) -> tuple[Task[T], bool]:
        procedure, blocks_source = next(self._source)
        self._tasks.append(task := self._scheduler.submit_task(procedure, len(self._tasks)))
        return task, blocks_source

    def _cancel_tasks(self) -> None:
        self._is_closed = True
        if not self._scheduler.is_forked():
            for task in self._tasks.copy():
                task.cancel()
