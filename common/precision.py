"""The data type, tolerances and ONNX opset of each precision."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Precision:
    name: str
    bits: int
    needs_gpu: bool
    # Absolute for a distance up to 0.02 (about a real image's LPIPS_2), and proportional above.
    tolerance: float
    # Relative, on a stage's whole output. It detects a wrong graph; it does not bound a score.
    graph_tolerance: float
    opset: int

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return {16: torch.float16, 32: torch.float32}[self.bits]

    def compute_tolerances(self, distances: Any) -> Any:
        """The absolute tolerance of each element of `distances`."""
        return self.tolerance * (distances / 0.02).clip(1)


# TensorRT needs opset 21's GroupNormalization; ONNX Runtime's CPU provider runs 18's form faster.
FP32 = Precision("fp32", 32, needs_gpu=False, tolerance=1e-5, graph_tolerance=1e-3, opset=18)
FP16 = Precision("fp16", 16, needs_gpu=True, tolerance=2e-4, graph_tolerance=5e-2, opset=21)
PRECISIONS = {precision.name: precision for precision in (FP32, FP16)}
