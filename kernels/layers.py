"""The layer weights that the operations take, and the activations passed between them."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

ConvKind = Literal["same", "down", "up"]


@dataclass(frozen=True, eq=False)
class Conv:
    """A zero-padded 1x1 or 3x3 convolution.

    `down` has stride 2 and pads only right and below. `up` follows a nearest 2x upsampling.
    """

    weight: Tensor  # (out, in, k, k), until `Ops.pack_weights` converts it to a kernel's layout
    bias: Tensor  # (out,)
    kind: ConvKind = "same"
    relu: bool = False
    # Its rounding errors are amplified downstream.
    needs_high_precision: bool = field(default=False, metadata={"stored_name": "delicate"})


@dataclass(frozen=True, eq=False)
class Norm:
    """GroupNorm, then an optional modulation by the latent (MoVQ), then an optional SiLU."""

    weight: Tensor  # (C,)
    bias: Tensor  # (C,)
    groups: int
    eps: float
    silu: bool = True
    modulation: Conv | None = None  # latent -> a gain and an offset for each channel, (2C, ...)

    @property
    def is_fusable(self) -> bool:
        """Whether it is GroupNorm and SiLU alone, which a CUDA convolution applies as it loads."""
        return self.silu and self.modulation is None


class Activation(NamedTuple):
    """A feature map, with optional statistics that save the next norm a pass over it."""

    values: Tensor  # (N, C, H, W)
    moments: Tensor | None = None  # in a form that only the producing `Ops` reads
