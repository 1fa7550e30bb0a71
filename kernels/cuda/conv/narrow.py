"""3x3 convolutions from and to RGB. They are bound by memory, so each reads its wide side once."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.base import Algorithm, ConvInputs, Gpu, PackedWeights
from hfi.kernels.cuda.epilogue import apply_relu
from hfi.kernels.cuda.layout import allocate_feature_map
from hfi.kernels.cuda.moments import allocate_moments, reduce_moments, store_moments
from hfi.kernels.cuda.norm import apply_silu, load_affine
from hfi.kernels.layers import Activation, Conv

_TERMS = tl.constexpr(27)  # 9 taps by 3 colors
_PADDED_TERMS = tl.constexpr(32)
_WIDE_CHANNELS = (64, 128)
_BLOCK_P = 128


def _is_rgb_conv(shape: ConvShape, narrow_channels: int, wide_channels: int) -> bool:
    is_plain = shape.kernel_size == 3 and shape.kind == "same" and not shape.has_residual
    return is_plain and narrow_channels == 3 and wide_channels in _WIDE_CHANNELS


def _pad_terms(weight: torch.Tensor) -> torch.Tensor:
    """(wide, 3, 3, 3) -> (wide, _PADDED_TERMS)."""
    return F.pad(weight.flatten(1), (0, _PADDED_TERMS.value - _TERMS.value)).contiguous()


class NarrowInput(Algorithm):
    """The first layer, as one matrix product with patches that are gathered into registers."""

    @property
    def name(self) -> str:
        return "narrow-input"

    def is_supported(self, shape: ConvShape, gpu: Gpu) -> bool:
        return _is_rgb_conv(shape, shape.in_channels, shape.out_channels)

    def pack_weights(self, conv: Conv, device: torch.device, dtype: torch.dtype) -> PackedWeights:
        weight = _pad_terms(conv.weight.permute(0, 2, 3, 1))
        return weight.to(device, dtype), conv.bias.to(device, torch.float32)

    def run_conv(self, shape: ConvShape, weights: PackedWeights, inputs: ConvInputs) -> Activation:
        x, block_count = inputs.apply_norm(), triton.cdiv(shape.height * shape.width, _BLOCK_P)
        out = allocate_feature_map(x, *shape.output_shape)
        moments = allocate_moments(out, block_count) if shape.needs_moments else None
        narrow_input_kernel[block_count, len(x)](
            x, *weights, out, moments, shape.height, shape.width,
            CHANNELS=shape.out_channels, RELU=shape.has_relu, BLOCK_P=_BLOCK_P,
            num_warps=shape.out_channels // 16, enable_fp_fusion=True,
        )  # fmt: skip
        return Activation(out, moments)


class NarrowOutput(Algorithm):
    """The last layer: the norm and all 9 taps as one 1x1 product, then a sum of shifted planes."""

    @property
    def name(self) -> str:
        return "narrow-output"

    def is_supported(self, shape: ConvShape, gpu: Gpu) -> bool:
        is_rgb = _is_rgb_conv(shape, shape.out_channels, shape.in_channels)
        return is_rgb and shape.has_norm and not shape.has_relu

    def pack_weights(self, conv: Conv, device: torch.device, dtype: torch.dtype) -> PackedWeights:
        weight = _pad_terms(conv.weight.permute(1, 2, 3, 0))
        return weight.to(device, dtype), conv.bias.to(device, torch.float32)

    def run_conv(self, shape: ConvShape, weights: PackedWeights, inputs: ConvInputs) -> Activation:
        (weight, bias), x, pixel_count = weights, inputs.x, shape.height * shape.width
        grid = triton.cdiv(pixel_count, _BLOCK_P), len(x)
        products = x.new_empty((len(x), _TERMS.value, pixel_count), dtype=torch.float32)
        tap_products_kernel[grid](
            x, inputs.affine, weight, products, pixel_count,
            CHANNELS=shape.in_channels, BLOCK_P=_BLOCK_P, enable_fp_fusion=True,
        )  # fmt: skip
        out = allocate_feature_map(x, *shape.output_shape)
        sum_taps_kernel[grid](
            products, bias, out, shape.height, shape.width, BLOCK_P=_BLOCK_P, enable_fp_fusion=True
        )
        return Activation(out)


@triton.jit(do_not_specialize=["height", "width"])
def narrow_input_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    moments_ptr: tl.tensor,  # or None
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    RELU: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    first_pixel = tl.program_id(1).to(tl.int64) * height * width
    pixel = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    term, channel = tl.arange(0, _PADDED_TERMS)[None, :], tl.arange(0, CHANNELS)
    row, column = pixel // width + term // 9 - 1, pixel % width + term // 3 % 3 - 1
    in_image = (term < _TERMS) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    offsets = (row * width + column) * 3 + term % 3
    patches = tl.load(x_ptr + first_pixel * 3 + offsets, mask=in_image, other=0)
    weights = tl.load(weight_ptr + channel[:, None] * _PADDED_TERMS + term)
    y = tl.dot(weights, patches.T).T + tl.load(bias_ptr + channel[None, :])
    if RELU:
        y = apply_relu(y)
    mask, offsets = pixel < height * width, pixel * CHANNELS + channel[None, :]
    tl.store(out_ptr + first_pixel * CHANNELS + offsets, y.to(tl.float16), mask=mask)
    if moments_ptr is not None:
        count = tl.minimum(BLOCK_P, height * width - tl.program_id(0) * BLOCK_P)
        block = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        moments = reduce_moments(y, mask, count)
        store_moments(moments_ptr, block, channel[None, :], CHANNELS, moments)


@triton.jit
def tap_products_kernel(
    x_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    products_ptr: tl.tensor,  # (N, _TERMS, pixels)
    pixel_count: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    image = tl.program_id(1).to(tl.int64)
    pixel = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    term, channel = tl.arange(0, _PADDED_TERMS)[None, :], tl.arange(0, CHANNELS)
    scale, shift = load_affine(affine_ptr, image, channel[None, :], CHANNELS)
    mask, offsets = pixel < pixel_count, pixel * CHANNELS + channel[None, :]
    x = tl.load(x_ptr + image * pixel_count * CHANNELS + offsets, mask=mask, other=0)
    weights = tl.load(weight_ptr + channel[:, None] * _PADDED_TERMS + term)
    products = tl.dot(apply_silu(x.to(tl.float32) * scale + shift).to(tl.float16), weights)
    pointers = products_ptr + image * _TERMS * pixel_count + (term * pixel_count + pixel)
    tl.store(pointers, products, mask=mask & (term < _TERMS))


@triton.jit(do_not_specialize=["height", "width"])
def sum_taps_kernel(
    products_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    BLOCK_P: tl.constexpr,
) -> None:
    first_pixel = tl.program_id(1).to(tl.int64) * height * width
    pixel = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    products_ptr += first_pixel * _TERMS
    for color in tl.static_range(3):
        accumulator = tl.zeros((BLOCK_P,), tl.float32) + tl.load(bias_ptr + color)
        for tap in tl.static_range(9):
            row, column = pixel // width + (tap // 3 - 1), pixel % width + (tap % 3 - 1)
            mask = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            offsets = ((tap * 3 + color) * height + row) * width + column
            accumulator += tl.load(products_ptr + offsets, mask=mask, other=0)
        pointers = out_ptr + (first_pixel + pixel) * 3 + color
        tl.store(pointers, accumulator, mask=pixel < height * width)
