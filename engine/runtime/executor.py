"""The runners of one device."""

from contextlib import nullcontext
from functools import partial

import torch

from hfi.backends.base import Backend
from hfi.models.probes import create_probe_images
from hfi.runtime import self_check
from hfi.runtime.cuda_runner import CudaRunner
from hfi.runtime.pipeline import Job, Operation, Pipeline, PipelineFunction
from hfi.runtime.runner import PauseFunction, Runner


class Executor:
    """Not thread-safe: once the scheduler has it, only the device's worker uses it."""

    def __init__(self, backend: Backend, pause_decoding: PauseFunction = nullcontext) -> None:
        self.backend, self._pause_decoding = backend, pause_decoding
        self._runners: dict[Operation, Runner] = {}
        uses_cuda_graphs = backend.stream is not None and backend.supports_cuda_graphs
        self._graph_pool = torch.cuda.graph_pool_handle() if uses_cuda_graphs else None

    def get_runner(self, job: Job, function: PipelineFunction = Pipeline.__call__) -> Runner:
        """Return the runner, loading its stages once. On a GPU, distances pass the self-check."""
        operation = Operation(job, function)
        if operation not in self._runners:
            self._runners[operation] = self._create_runner(operation)
        return self._runners[operation]

    def get_batch_size(self, operation: Operation) -> int:
        """Return the number of crops in the next call. It is 1 until the stages are loaded."""
        runner = self._runners.get(operation)
        return 1 if runner is None else runner.batch_size

    def run_self_check(self, job: Job) -> float:
        """Return the maximum error on the probe image. Raise if it exceeds the tolerance."""
        return self_check.check_backend(self.backend, job, self.get_runner(job))

    def warm_up(self, job: Job) -> None:
        runner = self.get_runner(job)
        for batch_size in runner.get_warmup_batch_sizes():
            runner(list(create_probe_images(job.side)) * batch_size)

    def _create_runner(self, operation: Operation) -> Runner:
        backend, job = self.backend, operation.job
        pipeline = Pipeline(backend, job)
        batch_size = max(pipeline.max_batch_size // len(job.views), 1)
        arguments = partial(operation.function, pipeline), batch_size, backend, self._pause_decoding
        if backend.stream is None:
            return Runner(*arguments)
        if not operation.computes_distances:  # too rare to be worth a CUDA graph's memory
            return CudaRunner(*arguments, job.side, None)
        runner = CudaRunner(*arguments, job.side, self._graph_pool)
        self_check.check_backend(backend, job, runner)
        return runner
