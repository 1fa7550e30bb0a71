"""The encoder and decoder of a latent diffusion model, as blocks of fused operations."""

from dataclasses import dataclass

from torch import Tensor

from hfi.kernels.layers import Activation, Conv, Norm
from hfi.kernels.ops import Ops
from hfi.models.stage import Shape, Stage, register_node


@register_node("Step")
@dataclass(frozen=True, eq=False)
class ConvBlock:
    conv: Conv
    norm: Norm | None = None  # before the convolution

    def __call__(self, ops: Ops, x: Activation, latent: Tensor) -> Activation:
        return ops.apply_conv(x, self.conv, self.norm, latent=latent)


@register_node("Resnet")
@dataclass(frozen=True, eq=False)
class Resnet:
    norm1: Norm
    conv1: Conv
    norm2: Norm
    conv2: Conv
    shortcut: Conv | None

    def __call__(self, ops: Ops, x: Activation, latent: Tensor) -> Activation:
        hidden = ops.apply_conv(x, self.conv1, self.norm1, latent=latent)
        skip = x if self.shortcut is None else ops.apply_conv(x, self.shortcut)
        return ops.apply_conv(hidden, self.conv2, self.norm2, skip.values, latent)


@register_node("Attention")
@dataclass(frozen=True, eq=False)
class Attention:
    """With K folded into `query` and V into `out`, the input is its own keys and values."""

    norm: Norm
    query: Conv
    out: Conv

    def __call__(self, ops: Ops, x: Activation, latent: Tensor) -> Activation:
        return ops.apply_attention(
            ops.apply_norm(x, self.norm, latent), self.query, self.out, x.values
        )


Block = ConvBlock | Resnet | Attention


@dataclass(frozen=True, eq=False)
class VaeStage(Stage):
    """An encoder (image in [-1, 1] -> latent) or a decoder (latent -> image, not clamped)."""

    channels: int  # of the input
    stride: int  # image pixels per input pixel, along each axis

    @property
    def role(self) -> str:
        return "encoder" if self.stride == 1 else "decoder"

    def get_input_shapes(self, size: int) -> dict[str, Shape]:
        side = size // self.stride
        return {"image" if self.stride == 1 else "latent": (self.channels, side, side)}

    def get_output_names(self) -> list[str]:
        return ["latent" if self.stride == 1 else "reconstruction"]


@register_node("Network")
@dataclass(frozen=True, eq=False)
class Network(VaeStage):
    blocks: tuple[Block, ...]

    def __call__(self, ops: Ops, *inputs: Tensor) -> tuple[Tensor, ...]:
        x = Activation(inputs[0])
        for block in self.blocks:
            x = block(ops, x, inputs[0])
        return (x.values,)
