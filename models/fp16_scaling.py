"""Scales a network's activations into FP16's range without changing what it computes.

GroupNorm ignores its input's scale when eps is scaled to match, and a power of two is exact in
floating point. SDXL needs this: its residual stream reaches 643,000, and FP16's maximum is 65,504.
"""

import math
from dataclasses import replace

from torch import Tensor

from hfi.common.errors import ModelError
from hfi.kernels.layers import Activation, Conv, Norm
from hfi.kernels.ops import Ops
from hfi.models.networks import Attention, Block, ConvBlock, Network, Resnet

# The limit on small probe images. It leaves a factor of 64 for larger and more extreme images.
MAX_ACTIVATION = 1024


def scale_for_fp16(network: Network, ops: Ops, x: Tensor) -> tuple[Network, Tensor]:
    """Return the rescaled network, and its output for the probe inputs `x`."""
    stream_peaks: list[float] = []  # a convolution on a residual stream starts the next stream
    hidden_peaks: list[float] = []
    activation = Activation(x)
    for block in network.pack_weights(ops).blocks:
        if isinstance(block, Resnet):
            hidden_peaks.append(
                _compute_peak(ops.apply_conv(activation, block.conv1, block.norm1, latent=x))
            )
        if _starts_stream(block):
            shortcut = block.shortcut if isinstance(block, Resnet) else None
            stream_peaks.append(
                0 if shortcut is None else _compute_peak(ops.apply_conv(activation, shortcut))
            )
        activation = block(ops, activation, x)
        stream_peaks[-1] = max(stream_peaks[-1], _compute_peak(activation))

    stream_peaks[-1] = 0  # the output keeps its scale
    stream_scales = map(_compute_scale, stream_peaks)
    hidden_scales = map(_compute_scale, hidden_peaks)
    blocks: list[Block] = []
    output_scale = 1.0
    for block in network.blocks:
        input_scale = output_scale
        output_scale = next(stream_scales) if _starts_stream(block) else input_scale
        match block:
            case ConvBlock(conv, None):
                blocks.append(ConvBlock(_rescale_conv(conv, input_scale, output_scale)))
            case ConvBlock(conv, Norm() as norm):
                conv = _rescale_conv(conv, 1, output_scale)
                blocks.append(ConvBlock(conv, _rescale_norm(norm, input_scale)))
            case Attention(norm, query, out):
                out = _rescale_conv(out, 1, output_scale)
                blocks.append(Attention(_rescale_norm(norm, input_scale), query, out))
            case Resnet(norm1, conv1, norm2, conv2, shortcut):
                hidden_scale = next(hidden_scales)
                blocks.append(
                    Resnet(
                        _rescale_norm(norm1, input_scale),
                        _rescale_conv(conv1, 1, hidden_scale),
                        _rescale_norm(norm2, hidden_scale),
                        _rescale_conv(conv2, 1, output_scale),
                        shortcut and _rescale_conv(shortcut, input_scale, output_scale),
                    )
                )
    return replace(network, blocks=tuple(blocks)), activation.values


def _starts_stream(block: Block) -> bool:
    return isinstance(block, ConvBlock) or (
        isinstance(block, Resnet) and block.shortcut is not None
    )


def _compute_peak(x: Activation) -> float:
    peak = float(x.values.abs().max())
    if not math.isfinite(peak):
        raise ModelError(f"expected finite FP32 activations, got {peak}: the weights are corrupt")
    return peak


def _compute_scale(peak: float) -> float:
    return 2.0 ** math.ceil(math.log2(max(peak / MAX_ACTIVATION, 1)))


def _rescale_conv(conv: Conv, input_scale: float, output_scale: float) -> Conv:
    """Adapt `conv` to an input divided by `input_scale` and an output divided by `output_scale`."""
    return replace(
        conv, weight=conv.weight * (input_scale / output_scale), bias=conv.bias / output_scale
    )


def _rescale_norm(norm: Norm, scale: float) -> Norm:
    return replace(norm, eps=norm.eps / scale**2)
