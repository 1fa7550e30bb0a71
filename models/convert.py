"""Converts diffusers modules to fused blocks, with exact rewrites applied to the weights."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from diffusers.models.attention_processor import SpatialNorm
from diffusers.models.autoencoders.vae import Decoder, Encoder
from torch import Tensor, nn

from hfi.kernels.layers import Conv, ConvKind, Norm
from hfi.models.networks import Attention, Block, ConvBlock, Network, Resnet

_CONVERTIBLE_MODEL_CLASSES = {"AutoencoderKL", "AutoencoderKLFlux2", "VQModel"}
_CONVERTIBLE_BLOCK_TYPES = {
    "DownEncoderBlock2D",
    "AttnDownEncoderBlock2D",
    "UpDecoderBlock2D",
    "AttnUpDecoderBlock2D",
}


def is_convertible(model: Any) -> bool:
    """Whether `convert_autoencoder` supports every block of `model`."""
    return (
        type(model).__name__ in _CONVERTIBLE_MODEL_CLASSES
        and type(model.encoder) is Encoder
        and type(model.decoder) is Decoder
        and {*model.config.down_block_types, *model.config.up_block_types}
        <= _CONVERTIBLE_BLOCK_TYPES
        and model.config.act_fn in ("silu", "swish")
    )


def convert_autoencoder(model: Any, latent_channels: int, stride: int) -> tuple[Network, Network]:
    encoder, decoder = model.encoder, model.decoder
    output_conv = _convert_conv(encoder.conv_out)
    if model.quant_conv is not None:
        output_conv = _fold_linear_into_conv(
            output_conv, model.quant_conv.weight.flatten(1), model.quant_conv.bias
        )
    # The channels after the mean's hold the posterior's variance, which is never used.
    output_conv = Conv(
        output_conv.weight[:latent_channels].clone(), output_conv.bias[:latent_channels].clone()
    )
    encoder_blocks = [
        ConvBlock(_convert_conv(encoder.conv_in)),
        *(block for level in encoder.down_blocks for block in _convert_level(level)),
        *_convert_mid_block(encoder.mid_block),
        ConvBlock(output_conv, _convert_norm(encoder.conv_norm_out)),
    ]
    decoder_blocks = [
        # Not folded into `conv_in`: its bias must not reach that convolution's zero padding.
        *(
            []
            if model.post_quant_conv is None
            else [ConvBlock(_convert_conv(model.post_quant_conv))]
        ),
        ConvBlock(_convert_conv(decoder.conv_in)),
        *_convert_mid_block(decoder.mid_block),
        *(block for level in decoder.up_blocks for block in _convert_level(level)),
        ConvBlock(_convert_conv(decoder.conv_out), _convert_norm(decoder.conv_norm_out)),
    ]
    encoder_stage = Network(3, 1, tuple(map(_require_high_precision, encoder_blocks)))
    return encoder_stage, Network(latent_channels, stride, tuple(decoder_blocks))


def _require_high_precision(block: Block) -> Block:
    """Flag an encoder block's convolutions as `needs_high_precision`.

    An encoder's rounding errors affect the score about 20 times more than a decoder's.
    """
    convs = {name: conv for name, conv in vars(block).items() if isinstance(conv, Conv)}
    changes: dict[str, Any] = {
        name: replace(conv, needs_high_precision=True) for name, conv in convs.items()
    }
    return replace(block, **changes)


def _convert_level(level: Any) -> Iterator[Block]:
    for i, resnet in enumerate(level.resnets):
        yield _convert_resnet(resnet)
        if hasattr(level, "attentions"):
            yield _convert_attention(level.attentions[i])
    for sampler in getattr(level, "downsamplers", None) or ():
        yield ConvBlock(_convert_conv(sampler.conv, "down"))
    for sampler in getattr(level, "upsamplers", None) or ():
        yield ConvBlock(_convert_conv(sampler.conv, "up"))


def _convert_mid_block(mid_block: Any) -> Iterator[Block]:
    yield _convert_resnet(mid_block.resnets[0])
    if mid_block.attentions[0] is not None:
        yield _convert_attention(mid_block.attentions[0])
    yield _convert_resnet(mid_block.resnets[1])


def _convert_resnet(block: Any) -> Resnet:
    shortcut = None if block.conv_shortcut is None else _convert_conv(block.conv_shortcut)
    return Resnet(
        _convert_norm(block.norm1),
        _convert_conv(block.conv1),
        _convert_norm(block.norm2),
        _convert_conv(block.conv2),
        shortcut,
    )


def _convert_attention(block: Any) -> Attention:
    # (Q x + q) . (K y + k) = K^T (Q x + q) . y, plus a term in x alone that the softmax ignores.
    # The softmax's weights sum to 1, so V can be applied after the weighted sum, not before it.
    key_weight = block.to_k.weight.T / math.sqrt(block.to_k.out_features)
    query = _fold_linear_into_conv(
        _convert_conv(block.to_q), key_weight, torch.zeros(len(key_weight))
    )
    out = _fold_linear_into_conv(
        _convert_conv(block.to_v), block.to_out[0].weight, block.to_out[0].bias
    )
    return Attention(_convert_norm(block.spatial_norm or block.group_norm, silu=False), query, out)


def _convert_norm(module: Any, silu: bool = True) -> Norm:
    modulation = None
    if isinstance(module, SpatialNorm):
        gain, offset = _convert_conv(module.conv_y), _convert_conv(module.conv_b)
        modulation = Conv(
            torch.cat([gain.weight, offset.weight]), torch.cat([gain.bias, offset.bias])
        )
        module = module.norm_layer
    return Norm(
        module.weight.data, module.bias.data, module.num_groups, module.eps, silu, modulation
    )


def _convert_conv(module: Any, kind: ConvKind = "same") -> Conv:
    weight = module.weight.data
    return Conv(
        weight[..., None, None] if isinstance(module, nn.Linear) else weight, module.bias.data, kind
    )


def _fold_linear_into_conv(conv: Conv, matrix: Tensor, bias: Tensor) -> Conv:
    """Return one convolution equal to `conv` followed by the channel map `matrix @ x + bias`."""
    matrix = matrix.data.double()
    weight = torch.tensordot(matrix, conv.weight.double(), 1)
    return Conv(weight.float(), (matrix @ conv.bias.double() + bias.data).float())
