"""The interface of a convolution algorithm."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.norm import apply_affine_norm
from hfi.kernels.layers import Activation, Conv

PackedWeights = tuple[Tensor, ...]


class Gpu(NamedTuple):
    capability: tuple[int, int]
    memory_bytes: int


class ConvInputs(NamedTuple):
    """Channels-last tensors of one dtype, apart from `affine`."""

    x: Tensor
    affine: Tensor | None = None  # of the GroupNorm that, with SiLU, precedes the convolution
    residual: Tensor | None = None

    def apply_norm(self) -> Tensor:
        """For an algorithm that cannot fuse the norm."""
        return self.x if self.affine is None else apply_affine_norm(self.x, self.affine)


class Algorithm(ABC):
    """Computes relu(conv(silu(norm(x))) + residual), and its moments if `shape.needs_moments`."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The algorithm's key in stored timings."""

    @property
    def winograd_tile_size(self) -> int:
        """0 for a direct convolution. A larger tile has a larger rounding error."""
        return 0

    @abstractmethod
    def is_supported(self, shape: ConvShape, gpu: Gpu) -> bool:
        """Whether the algorithm can run the layer in FP16, at any batch size."""

    @abstractmethod
    def pack_weights(self, conv: Conv, device: torch.device, dtype: torch.dtype) -> PackedWeights:
        """Convert a stored convolution to the tensors that `run_conv` takes."""

    @abstractmethod
    def run_conv(self, shape: ConvShape, weights: PackedWeights, inputs: ConvInputs) -> Activation:
        """Enqueue the kernels on the current stream. The inputs are not modified."""


@dataclass(frozen=True, eq=False)
class PackedConv(Conv):
    """A convolution whose stored weights stay on the host, and are packed on first use."""

    _packed: dict[tuple[type, int], PackedWeights] = field(default_factory=dict)

    def run_conv(self, algorithm: Algorithm, shape: ConvShape, inputs: ConvInputs) -> Activation:
        layout = type(algorithm), algorithm.winograd_tile_size
        if layout not in self._packed:
            self._packed[layout] = algorithm.pack_weights(self, inputs.x.device, inputs.x.dtype)
        return algorithm.run_conv(shape, self._packed[layout], inputs)
