"""The batch sizes of the GPU backends, from a stage's largest tensor and the device's memory."""

import torch

from hfi.common.precision import Precision
from hfi.models.footprint import compute_max_tensor_elements
from hfi.models.stage import Stage

_MAX_BATCH_SIZE = 192
_MAX_BATCH_PIXELS = 16 * 512**2  # a larger batch does not raise GPU utilization
# In FP16 that is 2^30 elements, half of the limit of TensorRT and ONNX Runtime.
_MAX_TENSOR_BYTES = 2**31
# A stage's activations take 3 to 5 times its largest tensor. The remainder is for the weights,
# the CUDA graphs' pool and the builder's workspace.
_DEVICE_MEMORY_PER_TENSOR_BYTE = 8


def get_max_tensor_bytes(device: torch.device | None, reserved_bytes: int = 0) -> int:
    """A power of two, so that a small change in the reported memory does not invalidate plans."""
    if device is None:
        return _MAX_TENSOR_BYTES
    total_bytes: int = torch.cuda.get_device_properties(device).total_memory
    limit = (total_bytes - reserved_bytes) // _DEVICE_MEMORY_PER_TENSOR_BYTE
    return min(1 << limit.bit_length() - 1, _MAX_TENSOR_BYTES)


def compute_max_batch_size(
    stage: Stage,
    size: int,
    precision: Precision,
    device: torch.device | None = None,
    reserved_bytes: int = 0,
) -> int:
    """The maximum batch size of a stage on `device`, or on a GPU with ample memory if None."""
    tensor_bytes = compute_max_tensor_elements(stage, size) * precision.bits // 8
    memory_limited_size = get_max_tensor_bytes(device, reserved_bytes) // tensor_bytes
    return max(min(_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS // size**2, memory_limited_size), 1)


def list_profile_batch_sizes(max_batch_size: int) -> list[int]:
    """Return each optimization profile's optimal batch size, which is also its maximum.

    One image fills an eighth of a full batch or less, and kernels tuned for a full batch would
    leave most of the GPU idle on it.
    """
    return sorted({min(max(max_batch_size // 8, 2), max_batch_size), max_batch_size})
