"""Random layers, and functions that run them on any `Ops`."""

from dataclasses import replace

import torch

from hfi.kernels.filters import Lowpass
from hfi.kernels.layers import Activation, Conv, Norm
from hfi.kernels.ops import Ops

FP64_OPS = Ops(dtype=torch.float64)
GAUSSIAN = Lowpass.parse_spec("gaussian")


def create_random_conv(in_channels, out_channels, k=3, **options):
    weight = torch.randn(out_channels, in_channels, k, k) / (k * in_channels**0.5)
    return Conv(weight, torch.randn(out_channels), **options)


def create_random_norm(channels, groups, **options):
    return Norm(torch.rand(channels) + 0.5, torch.randn(channels), groups, 1e-6, **options)


def move_to_device(ops, x):
    return None if x is None else x.to(ops.device, ops.dtype)


def create_activation(ops, x):
    """`x` as a convolution's output, with its moments."""
    identity = Conv(torch.eye(x.shape[1])[..., None, None], torch.zeros(x.shape[1]))
    return ops.apply_conv(Activation(move_to_device(ops, x)), ops.pack_weights(identity))


def pack_norm(ops, norm):
    return norm and replace(
        norm,
        weight=norm.weight.to(ops.device),
        bias=norm.bias.to(ops.device),
        modulation=norm.modulation and ops.pack_weights(norm.modulation),
    )


def run_conv_layer(ops, x, conv, norm=None, residual=None, latent=None):
    extras = move_to_device(ops, residual), move_to_device(ops, latent)
    return ops.apply_conv(
        create_activation(ops, x), ops.pack_weights(conv), pack_norm(ops, norm), *extras
    ).values
