"""Bias, residual, ReLU and moments in one pass over a convolution's output."""

import triton
import triton.language as tl
from torch import Tensor

from hfi.kernels.cuda.moments import allocate_moments, reduce_moments, store_moments

_BLOCK_P, _BLOCK_C = 64, 64


def apply_epilogue(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool, needs_moments: bool
) -> Tensor | None:
    """Update `x` in place and return its moments. Without `bias`, `x` is only read."""
    batch_size, channels, height, width = x.shape
    block_count = triton.cdiv(height * width, _BLOCK_P)
    moments = allocate_moments(x, block_count) if needs_moments else None
    conv_epilogue_kernel[block_count * triton.cdiv(channels, _BLOCK_C), batch_size](
        x, bias, residual, moments, height * width,
        CHANNELS=channels, RELU=relu, BLOCK_P=_BLOCK_P, BLOCK_C=_BLOCK_C, enable_fp_fusion=True,
    )  # fmt: skip
    return moments


@triton.jit
def apply_relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)  # unlike `tl.maximum`, this propagates NaN


@triton.jit(do_not_specialize=["pixel_count"])
def conv_epilogue_kernel(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,  # or None
    residual_ptr: tl.tensor,  # or None
    moments_ptr: tl.tensor,  # or None
    pixel_count: tl.tensor,
    CHANNELS: tl.constexpr,
    RELU: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    image, block = tl.program_id(1).to(tl.int64), tl.program_id(0) // CHANNEL_BLOCKS
    pixel = block * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    channel = tl.program_id(0) % CHANNEL_BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    offsets = (image * pixel_count + pixel) * CHANNELS + channel
    mask = (pixel < pixel_count) & (channel < CHANNELS)
    y = tl.load(x_ptr + offsets, mask=mask, other=0).to(tl.float32)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + channel, mask=channel < CHANNELS, other=0).to(tl.float32)
        if residual_ptr is not None:
            y += tl.load(residual_ptr + offsets, mask=mask, other=0).to(tl.float32)
        if RELU:
            y = apply_relu(y)
        tl.store(x_ptr + offsets, y, mask=mask)
    if moments_ptr is not None:
        moments = reduce_moments(y, mask, tl.minimum(BLOCK_P, pixel_count - block * BLOCK_P))
        first_block = image * tl.cdiv(pixel_count, BLOCK_P)
        store_moments(moments_ptr, first_block + block, channel, CHANNELS, moments)
