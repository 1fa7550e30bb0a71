"""Measures tensor sizes on torch's meta device, which computes nothing."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hfi.kernels.ops import Ops
from hfi.models.stage import Stage


class FootprintTracker(TorchDispatchMode):
    """Records the sizes of the tensors that are created inside its `with` block."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.max_element_count = 0  # elements of one tensor
        self.peak_bytes = 0  # of all simultaneously live tensors
        self._live_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self.max_element_count = max(self.max_element_count, tensor.numel())
                self._live_storages.add(tensor.untyped_storage())
        self.peak_bytes = max(
            self.peak_bytes, sum(storage.nbytes() for storage in self._live_storages)
        )
        return result


@torch.no_grad()
def compute_max_tensor_elements(stage: Stage, size: int) -> int:
    """Return the element count of the stage's largest tensor, for one image of side `size`."""
    ops = Ops("meta")
    packed_stage = stage.pack_weights(ops)
    inputs = [
        torch.empty(1, *shape, device="meta", dtype=ops.dtype)
        for shape in stage.get_input_shapes(size).values()
    ]
    with FootprintTracker() as footprint:
        packed_stage(ops, *inputs)
    return int(footprint.max_element_count)
