"""The thread that feeds one device."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol

from numpy.typing import NDArray

from hfi.runtime.executor import Executor
from hfi.runtime.runner import Launch
from hfi.runtime.task import Batch, Task


class BatchSource(Protocol):
    """The part of the scheduler that a worker uses."""

    def take_batch(self, worker: "DeviceWorker") -> Batch | None: ...
    def complete_batch(self, batch: Batch, outputs: Sequence[NDArray[Any]]) -> None: ...
    def fail_tasks(self, tasks: Iterable[Task[Any]], error: BaseException) -> None: ...
    def submit_to_pool(self, pool: ThreadPoolExecutor, function: Callable[[], None]) -> None: ...


class DeviceWorker:
    """Launches the next batch before it waits for the previous one, so the device stays busy."""

    def __init__(self, executor: Executor, scheduler: BatchSource) -> None:
        self.executor, self._scheduler = executor, scheduler
        self.device_seconds = 0.0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="hfi-device")
        self._launched: deque[tuple[Batch, list[Launch]]] = deque()

    def has_launched_batches(self) -> bool:
        return bool(self._launched)

    def schedule_step(self) -> None:
        self._scheduler.submit_to_pool(self._thread, self._run_step)

    def submit_function[T](self, function: Callable[[Executor], T]) -> Future[T]:
        def call_on_idle_device() -> T:
            self._complete_all_batches()
            return function(self.executor)

        return self._thread.submit(call_on_idle_device)

    def close(self) -> None:
        self.executor.backend.interrupt()
        self._thread.shutdown()
        self._complete_all_batches()  # the device may still be reading their memory

    def _run_step(self) -> None:
        if batch := self._scheduler.take_batch(self):
            with self._fail_batch_on_error(batch):
                runner = self.executor.get_runner(*batch.operation)
                launches = runner.launch_batches([crop.pixels for crop in batch.crops])
                self._launched.append((batch, launches))
                if len(self._launched) > 1:
                    self._complete_oldest_batch()
                if launches[-1].is_done():  # always, on a CPU
                    self._complete_oldest_batch()
        elif self._launched:
            self._complete_oldest_batch()
        else:
            return  # the scheduler has marked this worker as idle
        self.schedule_step()

    def _complete_all_batches(self) -> None:
        while self._launched:
            self._complete_oldest_batch()

    def _complete_oldest_batch(self) -> None:
        batch, launches = self._launched.popleft()
        with self._fail_batch_on_error(batch):
            outputs = [launch.wait_for_output() for launch in launches]
            self.device_seconds += sum(launch.get_seconds() for launch in launches)
            self._scheduler.complete_batch(batch, outputs)

    @contextmanager
    def _fail_batch_on_error(self, batch: Batch) -> Iterator[None]:
        """An error fails every task in the batch. Nothing is retried on another device."""
        try:
            yield
        except BaseException as error:
            error.add_note(f"device={self.executor.backend.device}, job={batch.operation.job}")
            self._scheduler.fail_tasks([crop.task for crop in batch.crops], error)
