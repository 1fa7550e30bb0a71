"""GroupNorm's statistics, which each convolution computes while its output is in registers.

A moments tensor is FP32 (N, blocks, 3, C). For each block of pixels it holds the count, the mean
and M2, the sum of squared deviations. E[x^2] - E[x]^2 would cancel on the residual streams.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hfi.kernels.layers import Norm

_MERGE_BLOCK_ELEMENTS = 2048


def allocate_moments(x: Tensor, block_count: int) -> Tensor:
    return x.new_empty((len(x), block_count, 3, x.shape[1]), dtype=torch.float32)


def compute_affine(moments: Tensor, norm: Norm) -> Tensor:
    """FP32 (N, 2, C): the scale and shift with which GroupNorm is `x * scale + shift`."""
    batch_size, block_count, _, channels = moments.shape
    affine = moments.new_empty((batch_size, 2, channels))
    block_c = triton.next_power_of_2(channels // norm.groups)
    compute_affine_kernel[norm.groups, batch_size](
        moments, norm.weight, norm.bias, affine, block_count, norm.eps,
        CHANNELS=channels, GROUP_SIZE=channels // norm.groups,
        BLOCK_B=max(_MERGE_BLOCK_ELEMENTS // block_c, 1), BLOCK_C=block_c, num_warps=8,
        enable_fp_fusion=True,
    )  # fmt: skip
    return affine


@triton.jit
def reduce_moments(y: tl.tensor, mask: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The moments of the `count` unmasked rows of (pixels, channels)."""
    mean = tl.sum(tl.where(mask, y, 0), 0, keep_dims=True) / count
    deviation = tl.where(mask, y - mean, 0)
    return count, mean, tl.sum(deviation * deviation, 0, keep_dims=True)


@triton.jit
def merge_moments(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Chan's update. Either count may be zero."""
    count = a[0] + b[0]
    delta, fraction = b[1] - a[1], b[0] / tl.maximum(count, 1.0)
    return count, a[1] + delta * fraction, a[2] + b[2] + delta * delta * a[0] * fraction


@triton.jit
def store_moments(
    moments_ptr: tl.tensor,
    block: tl.tensor,  # counted over all images
    channel: tl.tensor,
    CHANNELS: tl.constexpr,
    moments: tl.tuple,
) -> None:
    for i in tl.static_range(3):
        offsets = (block.to(tl.int64) * 3 + i) * CHANNELS + channel
        tl.store(moments_ptr + offsets, moments[i], mask=channel < CHANNELS)


@triton.jit(do_not_specialize=["block_count"])
def compute_affine_kernel(
    moments_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    affine_ptr: tl.tensor,
    block_count: tl.tensor,
    eps: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    image = tl.program_id(1).to(tl.int64)
    in_group = tl.arange(0, BLOCK_C)[None, :] < GROUP_SIZE
    channel = tl.program_id(0) * GROUP_SIZE + tl.arange(0, BLOCK_C)[None, :]
    count = tl.zeros((BLOCK_B, BLOCK_C), tl.float32)
    mean, m2, start = count, count, 0
    while start < block_count:
        block = start + tl.arange(0, BLOCK_B)[:, None]
        pointers = moments_ptr + (image * block_count + block) * (3 * CHANNELS) + channel
        mask = (block < block_count) & in_group
        loaded = (
            tl.load(pointers, mask=mask, other=0),
            tl.load(pointers + CHANNELS, mask=mask, other=0),
            tl.load(pointers + 2 * CHANNELS, mask=mask, other=0),
        )
        count, mean, m2 = merge_moments((count, mean, m2), loaded)
        start += BLOCK_B
    total_count = tl.sum(count)
    group_mean = tl.sum(count * mean) / total_count
    variance = tl.sum(m2 + count * (mean - group_mean) * (mean - group_mean)) / total_count
    scale = tl.load(weight_ptr + channel, mask=in_group) / tl.sqrt(variance + eps)
    shift = tl.load(bias_ptr + channel, mask=in_group) - group_mean * scale
    tl.store(affine_ptr + image * 2 * CHANNELS + channel, scale, mask=in_group)
    tl.store(affine_ptr + (image * 2 + 1) * CHANNELS + channel, shift, mask=in_group)
