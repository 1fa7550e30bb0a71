"""The autotuner's timings for one GPU, measured once and kept in the artifact directory."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from hfi.backends.gpu_key import get_gpu_directory
from hfi.backends.kernel_cache import use_kernel_cache
from hfi.common.artifact_store import ArtifactStore
from hfi.common.log import log
from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.autotuner import tune_layer
from hfi.kernels.cuda.conv.base import Gpu
from hfi.kernels.cuda.conv.precompile import precompile_kernels
from hfi.kernels.cuda.conv.selection import ALGORITHMS, list_tuned_batch_sizes
from hfi.models.conv_shapes import list_conv_shapes
from hfi.models.stage import Stage, compute_digest

# The distinct layers of a stage, and the batch sizes to tune them for.
_Workload = tuple[list[ConvShape], list[int]]


class StoredTimings:
    """Timings depend on shapes alone, so autoencoders of one architecture share them."""

    def __init__(self, store: ArtifactStore, device: torch.device) -> None:
        self.timings: dict[str, dict[str, dict[str, float]]] = {}
        self._store, self._device, self._directory = store, device, get_gpu_directory(device)
        properties = torch.cuda.get_device_properties(device)
        self._gpu = Gpu((properties.major, properties.minor), properties.total_memory)

    def load_or_tune_stages(self, max_batch_sizes: Mapping[Stage, int], size: int) -> None:
        """Add the layers of these stages, for images of `size` pixels, to `timings`."""
        workloads: dict[str, tuple[str, _Workload]] = {}
        for stage, max_batch_size in max_batch_sizes.items():
            if shapes := list(dict.fromkeys(list_conv_shapes(stage, size))):
                batch_sizes = list_tuned_batch_sizes(max_batch_size)
                key = compute_digest(f"{[*map(str, shapes)]} {batch_sizes}", {})[:16]
                name = f"{self._directory}/{stage.role}-{size}-{key}.json"
                workloads[name] = stage.role, (shapes, batch_sizes)
        untuned = [w for name, (_, w) in workloads.items() if not self._store.find_file(name, {})]
        if untuned:
            # A warning, so that a program that has not configured logging shows why it waits.
            log.warning("compiling and tuning the convolutions for %d px, once", size)
            layers = [shape for shapes, _ in untuned for shape in shapes]
            precompile_kernels(
                [(s, n) for s in layers for n in self._list_candidates(s)], self._device
            )
        for name, (role, workload) in workloads.items():
            path = self._store.get_or_create_file(
                name, {}, partial(self._tune_stage, role, workload)
            )
            for layer, by_batch_size in json.loads(path.read_text()).items():
                self.timings.setdefault(layer, {}).update(by_batch_size)

    def _list_candidates(self, shape: ConvShape) -> list[str]:
        return [name for name, each in ALGORITHMS.items() if each.is_supported(shape, self._gpu)]

    @torch.inference_mode()
    def _tune_stage(self, role: str, workload: _Workload, path: Path) -> None:
        shapes, batch_sizes = workload
        with (
            torch.cuda.device(self._device),
            torch.autocast("cuda", enabled=False),
            use_kernel_cache(self._store, self._directory),
        ):
            for index, shape in enumerate(shapes, 1):
                log.info("tuning the %s, layer %d of %d: %s", role, index, len(shapes), shape)
                candidates = [ALGORITHMS[name] for name in self._list_candidates(shape)]
                known = self.timings.setdefault(str(shape), {})
                for batch_size in (size for size in batch_sizes if str(size) not in known):
                    known[str(batch_size)] = tune_layer(shape, batch_size, candidates, self._device)
            torch.cuda.empty_cache()
        path.write_text(json.dumps({str(s): self.timings[str(s)] for s in shapes}, indent=1))
