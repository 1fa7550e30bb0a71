"""The reference definition of each operation, in torch. Exports and tests are based on it."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from hfi.kernels.conv_shape import ConvGeometry, get_conv_geometry
from hfi.kernels.filters import View, get_view_margin
from hfi.kernels.layers import Activation, Conv, Norm

LPIPS_EPS = 1e-10


class Ops:
    """The operations for one device and dtype. Subclasses override them with optimized kernels."""

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32):
        self.device = torch.device(device)
        self.dtype = dtype

    def pack_weights(self, conv: Conv) -> Conv:
        """Convert a convolution's weights, once, to the layout that `apply_conv` expects."""
        weight = merge_upsampling_taps(conv.weight) if conv.kind == "up" else conv.weight
        weight, bias = (t.to(self.device, self.dtype) for t in (weight, conv.bias))
        return replace(conv, weight=weight, bias=bias)

    def release_memory(self) -> None:
        """Free the memory that is cached between calls."""

    def compute_views(self, pixels: Tensor, views: tuple[View, ...]) -> Tensor:
        """uint8 (N, S + margin, S + margin, 3) -> (V * N, 3, S, S) in [-1, 1], view by view."""
        size = pixels.shape[1] - get_view_margin(views)
        image = pixels.float().permute(0, 3, 1, 2) / 255
        outputs = []
        for view in views:
            x = image[:, :, view.shift : view.shift + size, view.shift : view.shift + size]
            if view.is_rotated:
                x = x.flip(2, 3)
            for lowpass in view.filters:
                x = lowpass(x)
            outputs.append(x)
        return (2 * torch.cat(outputs) - 1).to(self.dtype)

    def apply_norm(self, x: Activation, norm: Norm, latent: Tensor | None = None) -> Tensor:
        weight, bias = norm.weight.to(self.dtype), norm.bias.to(self.dtype)
        y = F.group_norm(x.values, norm.groups, weight, bias, norm.eps)
        if (modulation := self.compute_modulation(norm, latent)) is not None:
            # Split first: upsampled together, they would be the decoder's largest tensor.
            channels = norm.weight.shape[0]
            gain, offset = modulation[:, :channels], modulation[:, channels:]
            y = y * F.interpolate(gain, size=y.shape[2:]) + F.interpolate(offset, size=y.shape[2:])
        return y * torch.sigmoid(y) if norm.silu else y

    def compute_modulation(self, norm: Norm, latent: Tensor | None) -> Tensor | None:
        """(N, 2C, h, w), at the latent's size: a 1x1 convolution commutes with upsampling."""
        if norm.modulation is None or latent is None:
            return None
        return self.apply_conv(Activation(latent), norm.modulation).values

    def apply_conv(
        self,
        x: Activation,
        conv: Conv,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        latent: Tensor | None = None,
    ) -> Activation:
        """relu(conv(norm(x)) + residual), where all but the convolution is optional."""
        y = run_conv(
            x.values if norm is None else self.apply_norm(x, norm, latent), conv, conv.bias
        )
        if residual is not None:
            y = y + residual
        return Activation(F.relu(y) if conv.relu else y)

    def apply_attention(self, x: Tensor, query: Conv, out: Conv, residual: Tensor) -> Activation:
        """out(attention(query(x), x)) + residual."""
        attended = self.compute_attention(self.apply_conv(Activation(x), query).values, x)
        return self.apply_conv(Activation(attended), out, residual=residual)

    def compute_attention(self, queries: Tensor, x: Tensor) -> Tensor:
        """One attention head over all pixels of (N, C, H, W). `x` is both keys and values."""
        tokens = x.flatten(2)  # (N, C, T)
        logits = queries.flatten(2).transpose(1, 2).float() @ tokens.float()  # SDXL's exceed 65,504
        return (tokens @ logits.softmax(-1).to(x.dtype).transpose(1, 2)).reshape(x.shape)

    def apply_max_pool(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 2)

    def compute_lpips(self, a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
        """One layer's LPIPS at each pixel: two (N, C, H, W) and (C,) -> FP32 (N, H, W)."""
        difference = compute_normalized_difference(a, b)
        return (difference * difference * weight[:, None, None]).sum(1)


def compute_normalized_difference(a: Tensor, b: Tensor) -> Tensor:
    """Return a - b in FP32, after scaling each pixel of both (N, C, H, W) to unit length."""
    a, b = a.float(), b.float()  # the eps is zero in FP16
    a, b = (x / ((x * x).sum(1, keepdim=True).sqrt() + LPIPS_EPS) for x in (a, b))
    return a - b


def merge_upsampling_taps(weight: Tensor) -> Tensor:
    """(out, in, 3, 3) -> (in, out, 4, 4), the weight of an equivalent transposed convolution.

    Upsampling repeats each pixel, so adjacent taps can be summed first: that is 4/9 of the work.
    """
    merge = weight.new_tensor([[0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]])
    return torch.einsum("ay,oiyx,bx->ioab", merge, weight, merge).contiguous()


def run_conv(x: Tensor, conv: Conv, bias: Tensor | None) -> Tensor:
    geometry = get_conv_geometry(conv.kind, conv.weight.shape[-1])
    conv_function = F.conv_transpose2d if geometry.is_transposed else F.conv2d
    return conv_function(
        pad_conv_input(x, geometry), conv.weight, bias, geometry.stride, geometry.padding
    )


def pad_conv_input(x: Tensor, geometry: ConvGeometry) -> Tensor:
    """Add the asymmetric padding, which torch's convolutions do not take as an argument."""
    return F.pad(x, (0, geometry.end_padding) * 2) if geometry.end_padding else x
