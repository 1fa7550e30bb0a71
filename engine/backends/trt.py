"""TensorRT plans on torch's memory and streams."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hfi.backends.base import Backend, StageFunction
from hfi.backends.batch_policy import list_profile_batch_sizes
from hfi.export.plans import get_or_build_plan
from hfi.export.tensorrt_api import TensorRT, load_tensorrt
from hfi.models.stage import Stage

_DTYPES = {"HALF": torch.float16, "FLOAT": torch.float32}


class Workspace:
    """One buffer of working memory for all plans, which run one after another.

    It grows only outside a CUDA graph's capture, because every call is first run uncaptured.
    Memory taken during a capture would stay in the graphs' pool, once for each batch size.
    """

    def __init__(self) -> None:
        self._buffer: Tensor | None = None
        self._captured_buffers: dict[int, Tensor] = {}  # a graph keeps using the captured address

    def get_buffer(self, size_bytes: int, device: torch.device) -> Tensor:
        if self._buffer is None or len(self._buffer) < size_bytes:
            self._buffer = None  # so that the old and the new are not held together
            torch.cuda.empty_cache()
            self._buffer = torch.empty(max(size_bytes, 1), dtype=torch.uint8, device=device)
        if torch.cuda.is_current_stream_capturing():
            self._captured_buffers[self._buffer.data_ptr()] = self._buffer
        return self._buffer


class TrtBackend(Backend):
    name = "tensorrt"

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace()

    def _requires_fixed_size(self, stage: Stage) -> bool:
        return True

    def _create_stage_function(self, stage: Stage, size: int) -> StageFunction:
        batch_sizes = list_profile_batch_sizes(self.get_max_batch_size(stage, size))
        path = get_or_build_plan(self.store, stage, size, self.precision, self.device, batch_sizes)
        input_names, output_names = list(stage.get_input_shapes(size)), stage.get_output_names()
        with torch.cuda.device(self.device):
            return PlanRunner(
                load_tensorrt(),
                path.read_bytes(),
                input_names,
                output_names,
                batch_sizes,
                self._workspace,
            )


class PlanRunner:
    def __init__(
        self,
        trt: TensorRT,
        serialized: bytes,
        input_names: Sequence[str],
        output_names: Sequence[str],
        profile_batch_sizes: Sequence[int],
        workspace: Workspace,
    ) -> None:
        self._trt, self._input_names, self._output_names = trt, input_names, output_names
        self._profile_batch_sizes, self._workspace = profile_batch_sizes, workspace
        self._runtime = trt.api.Runtime(trt.logger)
        self._engine = trt.check_result(
            self._runtime.deserialize_cuda_engine(serialized), "load a plan"
        )
        self._contexts: dict[int, tuple[Any, int]] = {}

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        check_result, device = self._trt.check_result, inputs[0].device
        stream = torch.cuda.current_stream(device).cuda_stream
        tensors = {name: x.contiguous() for name, x in zip(self._input_names, inputs, strict=True)}
        context, workspace_bytes = self._get_context(tensors, stream)
        for name in self._output_names:
            shape, dtype = context.get_tensor_shape(name), self._engine.get_tensor_dtype(name)
            tensors[name] = torch.empty(tuple(shape), dtype=_DTYPES[dtype.name], device=device)
        for name, tensor in tensors.items():
            check_result(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        workspace = self._workspace.get_buffer(workspace_bytes, device)
        context.set_device_memory(workspace.data_ptr(), len(workspace))
        check_result(context.execute_async_v3(stream), "execute a plan")
        return tuple(tensors[name] for name in self._output_names)

    def _get_context(self, inputs: dict[str, Tensor], stream: int) -> tuple[Any, int]:
        """Return the batch size's context and workspace size: a CUDA graph fixes its shapes."""
        check_result, batch_size = self._trt.check_result, len(inputs[self._input_names[0]])
        if batch_size not in self._contexts:
            strategy = self._trt.api.ExecutionContextAllocationStrategy.USER_MANAGED
            context = check_result(
                self._engine.create_execution_context(strategy), "create an execution context"
            )
            profile = next(
                i
                for i, max_batch_size in enumerate(self._profile_batch_sizes)
                if batch_size <= max_batch_size
            )
            check_result(
                context.set_optimization_profile_async(profile, stream), "select a profile"
            )
            for name, x in inputs.items():
                check_result(
                    context.set_input_shape(name, tuple(x.shape)), f"set the shape of {name}"
                )
            self._contexts[batch_size] = context, context.update_device_memory_size_for_shapes()
        return self._contexts[batch_size]
