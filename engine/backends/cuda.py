"""The torch backend on a GPU: Triton, cuBLAS and cuDNN, with autotuned convolutions in FP16."""

from collections.abc import Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from hfi.backends.base import Backend, StageFunction
from hfi.backends.batch_policy import compute_max_batch_size
from hfi.backends.gpu_key import get_gpu_directory
from hfi.backends.kernel_cache import use_kernel_cache
from hfi.backends.tuning import StoredTimings
from hfi.backends.winograd_accuracy import get_max_tile_sizes
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP16, Precision
from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.base import Algorithm
from hfi.kernels.cuda.conv.cudnn import Cudnn
from hfi.kernels.cuda.conv.selection import select_algorithm
from hfi.kernels.cuda.conv.winograd import get_reserved_bytes
from hfi.kernels.cuda.ops import CudaOps
from hfi.kernels.filters import View
from hfi.kernels.ops import Ops
from hfi.models.conv_shapes import list_conv_shapes
from hfi.models.model import Model
from hfi.models.stage import Stage


class CudaBackend(Backend):
    name = "torch"

    def __init__(self, store: ArtifactStore, device: torch.device, precision: Precision) -> None:
        super().__init__(store, device, precision)
        self._timings = StoredTimings(store, device)
        self._max_tile_sizes: dict[tuple[str, int], int] = {}  # by stage name and image size
        self._packed_stages: dict[str, Stage] = {}  # all sizes share the packed weights
        self._prepared: set[tuple[object, ...]] = set()
        self._use_kernel_cache = use_kernel_cache(store, get_gpu_directory(device))
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        self._reserved_bytes = get_reserved_bytes(total_bytes) if precision == FP16 else 0

    @cached_property
    def ops(self) -> Ops:
        use_cache = self._use_kernel_cache

        class CachedOps(CudaOps):
            @use_cache
            def compute_views(self, pixels: Tensor, views: tuple[View, ...]) -> Tensor:
                return super().compute_views(pixels, views)

        return CachedOps(self.device, self.precision.dtype)

    def prepare_models(self, autoencoders: Sequence[Model], distance: Model, size: int) -> None:
        if self.precision != FP16 or (size, distance, *autoencoders) in self._prepared:
            return
        for autoencoder in autoencoders:
            limits = self._get_max_tile_sizes(autoencoder, distance, size)
            for stage, limit in zip(autoencoder.stages, limits, strict=True):
                # Autoencoders can share an encoder, which then takes the stricter limit.
                known = self._max_tile_sizes.get((stage.name, size), limit)
                self._max_tile_sizes[stage.name, size] = min(known, limit)
        stages = [stage for model in (*autoencoders, distance) for stage in model.stages]
        self._timings.load_or_tune_stages(
            {stage: self.get_max_batch_size(stage, size) for stage in stages}, size
        )
        self._prepared.add((size, distance, *autoencoders))

    def list_algorithms(self, stage: Stage, size: int, batch_size: int) -> dict[str, str]:
        shapes = list_conv_shapes(stage, size)
        return {str(s): self._select_algorithm(stage, size, s, batch_size).name for s in shapes}

    def _get_max_tile_sizes(self, autoencoder: Model, distance: Model, size: int) -> list[int]:
        if not self._reserved_bytes:  # this GPU is too small for Winograd
            return [0, 0]
        measure = self._use_kernel_cache(get_max_tile_sizes)
        with torch.cuda.device(self.device):
            fp32_ops = CudaOps(self.device, torch.float32)
            return measure(self.store, autoencoder, distance, size, fp32_ops)

    def _select_algorithm(
        self, stage: Stage, size: int, shape: ConvShape, batch_size: int
    ) -> Algorithm:
        if self.precision != FP16:
            return Cudnn()
        max_tile_size = self._max_tile_sizes.get((stage.name, size), 0)
        return select_algorithm(self._timings.timings, shape, batch_size, max_tile_size)

    def _compute_max_batch_size(self, stage: Stage, size: int) -> int:
        return compute_max_batch_size(
            stage, size, self.precision, self.device, self._reserved_bytes
        )

    def _requires_fixed_size(self, stage: Stage) -> bool:
        return True

    def _create_stage_function(self, stage: Stage, size: int) -> StageFunction:
        select = partial(self._select_algorithm, stage, size)
        ops = CudaOps(self.device, self.precision.dtype, select)
        if stage.name not in self._packed_stages:
            self._packed_stages[stage.name] = stage.pack_weights(ops)
        return self._use_kernel_cache(partial(self._packed_stages[stage.name], ops))
