"""One benchmark case, and the components from which its implementations are built."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hfi import Engine
from hfi.common.files import write_atomically
from hfi.common.precision import PRECISIONS
from hfi.export.graphs import convert_to_onnx
from hfi.kernels.filters import Lowpass
from hfi.models.perceptual import download_vgg
from hfi.models.registry import DEFAULT_ENSEMBLE, resolve_sources
from hfi.models.seeded import create_seeded_vgg

Scorer = Callable[[NDArray[np.uint8]], Any]  # (N, S, S, 3) -> N scores


@dataclass(frozen=True)
class BenchmarkCase:
    ae: str  # a name or a path
    size: int
    distance: str
    lowpass: str
    device: str
    precision: str
    seeded: bool
    artifacts: str | None
    temporary_directory: Path  # not shared with other cases
    # For the implementations that score files:
    files: tuple[str, ...] = ()
    ensemble: tuple[str, ...] = DEFAULT_ENSEMBLE

    def create_engine(self, **options: Any) -> Engine:
        names = ("ae", "size", "distance", "lowpass", "device", "precision", "artifacts")
        return Engine(**{name: getattr(self, name) for name in names} | options)

    def load_vgg_weights(self) -> dict[str, Tensor]:
        return create_seeded_vgg() if self.seeded else download_vgg()

    def load_diffusers_distance(
        self, precision: str = "fp32", runs_all_levels: bool = False
    ) -> Any:
        from hfi.benchmarks.latency.diffusers_baselines import DiffusersDistance
        from hfi.models.loading import load_diffusers_model

        module = DiffusersDistance(
            load_diffusers_model(resolve_sources(self.ae)[0]),
            self.load_vgg_weights(),
            self.distance,
            runs_all_levels,
        )
        return (module.convert_to_fp16() if precision == "fp16" else module).eval()

    def convert_pixels(self, pixels: NDArray[np.uint8]) -> Tensor:
        return torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2).contiguous() / 255

    def get_max_batch_size(self, max_batch_size_at_512: int) -> int:
        """Scale a peer's GPU batch limit from 512 px to `size`. The CPU has no limit."""
        if self.device == "cpu":
            return sys.maxsize
        return max(max_batch_size_at_512 * 512**2 // self.size**2, 1)

    def create_hfi_scorer(
        self, distance: Callable[[Tensor], Tensor], max_batch_size_at_512: int = 16
    ) -> Scorer:
        """Create an HFI scorer from `distance`, which computes d(x) for a batch in [0, 1]."""
        max_batch_size = self.get_max_batch_size(
            max_batch_size_at_512 if self.precision == "fp16" else max_batch_size_at_512 // 2
        )
        lowpass = Lowpass.parse_spec(self.lowpass)

        @torch.no_grad()
        def score_pixels(pixels: NDArray[np.uint8]) -> Any:
            x = self.convert_pixels(pixels)
            parts = torch.cat([x, lowpass(x)]).split(min(max_batch_size, 2 * len(x)))
            sharp, blurred = torch.cat([distance(part).float() for part in parts]).chunk(2)
            return (sharp - blurred).cpu().numpy()

        return score_pixels

    def get_or_export_plain_graph(self) -> Path:
        """Export the diffusers and lpips modules unchanged, except for VGG's unused levels."""
        path = self.temporary_directory / "plain.onnx"
        if not path.exists():
            x = torch.rand(2, 3, self.size, self.size)
            module = self.load_diffusers_distance(self.precision)
            opset = PRECISIONS[self.precision].opset
            with write_atomically(path) as partial_path, torch.no_grad():
                model = convert_to_onnx(
                    module, (x,), ["image"], [{0: "batch"}], ["distance"], opset
                )
                partial_path.write_bytes(model.SerializeToString())
        return path
