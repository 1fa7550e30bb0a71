"""The CUDA kernels' FP16 rounding, emulated in FP32 so that any machine can measure its effect."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hfi.kernels import winograd
from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.layers import Activation, Conv, Norm
from hfi.kernels.ops import Ops, run_conv


class Fp16Emulation(Ops):
    """Rounds each tensor that the CUDA kernels store. Sums are FP32, as on tensor cores.

    With a `winograd_tile_size`, every layer that supports Winograd uses it.
    """

    def __init__(self, winograd_tile_size: int = 0, device: torch.device | str = "cpu") -> None:
        super().__init__(device)
        self._tile_size = winograd_tile_size

    def pack_weights(self, conv: Conv) -> Conv:
        return replace(conv, weight=conv.weight.to(self.device), bias=conv.bias.to(self.device))

    def apply_norm(self, x: Activation, norm: Norm, latent: Tensor | None = None) -> Tensor:
        return _round_to_fp16(super().apply_norm(x, norm, latent))

    def apply_conv(
        self,
        x: Activation,
        conv: Conv,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        latent: Tensor | None = None,
    ) -> Activation:
        height, width = x.values.shape[2:]
        shape = ConvShape.from_conv(conv, height, width, norm is not None, residual is not None)
        uses_winograd = self._tile_size > 0 and winograd.supports_fp16(shape)
        y = _round_to_fp16(x.values)
        if norm is not None:
            is_fused = uses_winograd and norm.is_fusable
            y = (super().apply_norm if is_fused else self.apply_norm)(Activation(y), norm, latent)
        if uses_winograd:
            y = _convolve_winograd(y, conv, self._tile_size)
        else:
            packed = super().pack_weights(conv)
            y = run_conv(y, replace(packed, weight=_round_to_fp16(packed.weight)), None)
        y = y + conv.bias[:, None, None]
        if residual is not None:
            y = y + residual
        return Activation(_round_to_fp16(F.relu(y) if conv.relu else y))


def _round_to_fp16(x: Tensor) -> Tensor:
    return x.half().float()


def _convolve_winograd(x: Tensor, conv: Conv, tile_size: int) -> Tensor:
    is_upsampling = conv.kind == "up"
    transforms = winograd.compute_fp16_transforms(tile_size, is_upsampling)
    input_matrix, output_matrix = x.new_tensor(transforms.input), x.new_tensor(transforms.output)
    step, side = output_matrix.shape
    height, width = (length + is_upsampling for length in x.shape[2:])
    padding = (1, -width % step + 1, 1, -height % step + 1)
    tiles = F.pad(x, padding).unfold(2, side, step).unfold(3, side, step)  # (N, C, y, x, i, j)
    tiles = tiles.permute(4, 5, 0, 2, 3, 1)
    transformed = torch.kron(input_matrix, input_matrix) @ tiles.reshape(side * side, -1)
    weight, scale = winograd.transform_fp16_weights(conv, tile_size)
    products = _round_to_fp16(transformed).view(side * side, -1, x.shape[1]) @ weight.float().mT
    y = torch.kron(output_matrix, output_matrix) @ _round_to_fp16(products).flatten(1)
    y = y.view(step, step, *tiles.shape[2:5], -1) * scale
    y = y.permute(2, 5, 3, 0, 4, 1).flatten(4).flatten(2, 3)[:, :, :height, :width]
    if is_upsampling:  # interleave the four phases
        y = torch.unflatten(y, 1, (2, 2, -1)).permute(0, 3, 4, 1, 5, 2)
        return y.flatten(4).flatten(2, 3)[:, :, 1:-1, 1:-1]
    return y
