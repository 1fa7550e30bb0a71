"""One layer's LPIPS distance at each pixel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hfi.kernels.ops import LPIPS_EPS

_BLOCK_ELEMENTS = 2048


def compute_lpips(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """Two (N, C, H, W) and (C,) -> FP32 (N, H, W)."""
    batch_size, channels, height, width = a.shape
    out = a.new_empty((batch_size, height, width), dtype=torch.float32)
    block_c = triton.next_power_of_2(channels)
    block_p = max(_BLOCK_ELEMENTS // block_c, 1)
    lpips_kernel[(triton.cdiv(out.numel(), block_p),)](
        a, b, weight, out, out.numel(), LPIPS_EPS,
        CHANNELS=channels, BLOCK_P=block_p, BLOCK_C=block_c, enable_fp_fusion=True,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["pixel_count"])
def lpips_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pixel_count: tl.tensor,  # of all images
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,  # at least CHANNELS
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)[:, None]
    channel = tl.arange(0, BLOCK_C)[None, :]
    offsets, mask = pixel * CHANNELS + channel, (pixel < pixel_count) & (channel < CHANNELS)
    a = tl.load(a_ptr + offsets, mask=mask, other=0).to(tl.float32)
    b = tl.load(b_ptr + offsets, mask=mask, other=0).to(tl.float32)
    a *= 1 / (tl.sqrt(tl.sum(a * a, 1, keep_dims=True)) + eps)
    b *= 1 / (tl.sqrt(tl.sum(b * b, 1, keep_dims=True)) + eps)
    weighted = (a - b) * (a - b) * tl.load(weight_ptr + channel, mask=channel < CHANNELS, other=0)
    tl.store(out_ptr + pixel, tl.sum(weighted, 1, keep_dims=True), mask=pixel < pixel_count)
