"""GroupNorm as a scale and shift, then MoVQ's modulation, then SiLU. Arithmetic is FP32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_ELEMENTS = 4096
_MAX_BLOCK_C = 128


def apply_affine_norm(
    x: Tensor, affine: Tensor, silu: bool = True, modulation: Tensor | None = None
) -> Tensor:
    """`affine` is from `compute_affine`. `modulation` is (N, 2C, h, w), upsampled on the fly."""
    batch_size, channels, height, width = x.shape
    out = torch.empty_like(x)
    block_c = min(triton.next_power_of_2(channels), _MAX_BLOCK_C)
    block_p = _BLOCK_ELEMENTS // block_c
    block_count = triton.cdiv(height * width, block_p) * triton.cdiv(channels, block_c)
    upsample_factor = 1 if modulation is None else width // modulation.shape[3]
    normalize_kernel[block_count, batch_size](
        x, affine, modulation, out, height, width, upsample_factor,
        CHANNELS=channels, SILU=silu, BLOCK_P=block_p, BLOCK_C=block_c, enable_fp_fusion=True,
    )  # fmt: skip
    return out


@triton.jit
def load_affine(
    affine_ptr: tl.tensor, image: tl.tensor, channel: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    pointers, mask = affine_ptr + image * (2 * CHANNELS) + channel, channel < CHANNELS
    return tl.load(pointers, mask=mask, other=0), tl.load(pointers + CHANNELS, mask=mask, other=0)


@triton.jit
def apply_silu(x: tl.tensor) -> tl.tensor:
    # rsqrt is one instruction, where a division takes several.
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return x * root * root


@triton.jit(do_not_specialize=["height", "width", "upsample_factor"])
def normalize_kernel(
    x_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    modulation_ptr: tl.tensor,  # or None
    out_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    upsample_factor: tl.tensor,
    CHANNELS: tl.constexpr,
    SILU: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + BLOCK_C - 1) // BLOCK_C
    image = tl.program_id(1).to(tl.int64)
    pixel = tl.program_id(0) // CHANNEL_BLOCKS * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    channel = tl.program_id(0) % CHANNEL_BLOCKS * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    offsets = (image * height * width + pixel) * CHANNELS + channel
    mask = (pixel < height * width) & (channel < CHANNELS)
    scale, shift = load_affine(affine_ptr, image, channel, CHANNELS)
    y = tl.load(x_ptr + offsets, mask=mask, other=0).to(tl.float32) * scale + shift
    if modulation_ptr is not None:
        row = image * (height // upsample_factor) + pixel // width // upsample_factor
        cell = row * (width // upsample_factor) + pixel % width // upsample_factor
        pointers = modulation_ptr + cell * (2 * CHANNELS) + channel
        y *= tl.load(pointers, mask=mask, other=0).to(tl.float32)
        y += tl.load(pointers + CHANNELS, mask=mask, other=0).to(tl.float32)
    if SILU:
        y = apply_silu(y)
    tl.store(out_ptr + offsets, y, mask=mask)
