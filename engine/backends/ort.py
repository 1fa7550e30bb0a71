"""The exported graphs on ONNX Runtime's CPU or CUDA provider."""

import io
import os
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from hfi.backends.base import Backend, StageFunction
from hfi.common.cores import count_usable_cores
from hfi.common.errors import BackendError
from hfi.export.graphs import get_or_export_graph
from hfi.models.stage import Stage

_NUMPY_DTYPES = {torch.uint8: np.uint8, torch.float16: np.float16, torch.float32: np.float32}


class OrtBackend(Backend):
    name = "onnxruntime"
    supports_cuda_graphs = False  # it allocates and synchronizes inside a run

    def get_max_batch_size(self, stage: Stage, size: int) -> int:
        max_batch_size = super().get_max_batch_size(stage, size)
        # On a GPU each session keeps its own arena, so the stages' memory adds up.
        return max(max_batch_size // 4, 1) if self.device.type == "cuda" else max_batch_size

    def _requires_fixed_size(self, stage: Stage) -> bool:
        # cuDNN tunes itself again whenever one session's shapes alternate.
        return self.device.type == "cuda" or not stage.supports_dynamic_size

    def _create_stage_function(self, stage: Stage, size: int) -> StageFunction:
        import_onnxruntime(self.device)  # fail before exporting, not after
        path = get_or_export_graph(self.store, stage, size, self.precision)
        if self.device.type == "cpu":
            return OrtSession(path, self.device, None)
        import onnx

        from hfi.export.group_norm import fuse_group_norms

        fused = fuse_group_norms(onnx.load(path)).SerializeToString()
        return OrtSession(fused, self.device, self.stream)


def import_onnxruntime(device: torch.device) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
    extra = "cuda" if device.type == "cuda" else "cpu"
    hint = f"install hfi-engine's `{extra}` extra, and never `cpu` together with `cuda` or `gpu`"
    try:
        import onnxruntime
    except ImportError as error:
        raise BackendError(f"ONNX Runtime is not installed: {hint}") from error
    if _get_provider_name(device) not in onnxruntime.get_available_providers():
        raise BackendError(f"this ONNX Runtime has no {_get_provider_name(device)}: {hint}")
    return onnxruntime


@cache
def _preload_cuda_libraries() -> str:
    """Loads the libraries that torch does not, such as cuRAND. Returns the failures, if any."""
    import onnxruntime

    with redirect_stdout(io.StringIO()) as output:  # it prints them, and stdout may be a CSV file
        onnxruntime.preload_dlls()
    return "; ".join(line for line in output.getvalue().splitlines() if "Failed to load" in line)


def _describe_cuda_failure() -> str:
    if failures := _preload_cuda_libraries():
        return f'{failures}. Install them with `pip install "onnxruntime-gpu[cuda,cudnn]"`'
    return (
        "ONNX Runtime has logged the cause to stderr. Check that onnxruntime-gpu was built for "
        f"torch's CUDA version ({torch.version.cuda})"
    )


def _get_provider_name(device: torch.device) -> str:
    return f"{device.type.upper()}ExecutionProvider"


class OrtSession:
    def __init__(
        self, model: Path | bytes, device: torch.device, stream: torch.cuda.Stream | None
    ) -> None:
        ort = import_onnxruntime(device)
        options = ort.SessionOptions()
        options.intra_op_num_threads = count_usable_cores()
        options.enable_mem_pattern = False  # it would hold a second copy of the working memory
        # Each stage has its own threads, which would spin while the next stage works.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        provider_options = {}
        if stream is not None:
            _preload_cuda_libraries()
            provider_options = {
                "device_id": str(device.index),
                "user_compute_stream": str(stream.cuda_stream),
                "arena_extend_strategy": "kSameAsRequested",
                "use_tf32": "0",
                "prefer_nhwc": "1",
            }
        self._device = device
        self._session = ort.InferenceSession(
            model, options, [(_get_provider_name(device), provider_options)]
        )
        self._session.disable_fallback()
        if (active_provider := self._session.get_providers()[0]) != _get_provider_name(device):
            raise BackendError(
                f"ONNX Runtime could not start {_get_provider_name(device)} and "
                f"selected {active_provider}: {_describe_cuda_failure()}"
            )

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        binding, location = self._session.io_binding(), (self._device.type, self._device.index or 0)
        contiguous_inputs = [x.contiguous() for x in inputs]
        for node_arg, x in zip(self._session.get_inputs(), contiguous_inputs, strict=True):
            binding.bind_input(
                node_arg.name, *location, _NUMPY_DTYPES[x.dtype], x.shape, x.data_ptr()
            )
        for node_arg in self._session.get_outputs():
            binding.bind_output(node_arg.name, *location)
        self._session.run_with_iobinding(binding)
        return tuple(from_dlpack(value) for value in binding.get_outputs())
