"""All views of a batch of crops in one kernel: shift, rotation, low-pass filter and scaling."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from hfi.kernels.filters import View

_BLOCK_SIZE = 1024


class ViewTables(NamedTuple):
    taps: Tensor  # (views, taps): each view's filters as one separable kernel
    geometry: Tensor  # (views, 2): each view's shift, and whether it is rotated


def create_view_tables(views: tuple[View, ...], device: torch.device) -> ViewTables | None:
    """None if a filter is not a separable convolution."""
    chains = [[lowpass.compute_taps() for lowpass in view.filters] for view in views]
    if any(taps is None for chain in chains for taps in chain):
        return None
    # Symmetric filters keep a reflected border reflected, so a chain of them is one filter.
    merged = [reduce(np.convolve, chain, np.ones(1)) for chain in chains]  # type: ignore[arg-type]
    max_length = max(map(len, merged))
    table = np.stack([np.pad(taps, (max_length - len(taps)) // 2) for taps in merged])
    geometry = [(view.shift, view.is_rotated) for view in views]
    return ViewTables(
        torch.tensor(table, dtype=torch.float32, device=device),
        torch.tensor(geometry, dtype=torch.int32, device=device),
    )


def compute_views(pixels: Tensor, tables: ViewTables, size: int, dtype: torch.dtype) -> Tensor:
    """uint8 (N, crop_size, crop_size, 3) -> (views * N, 3, size, size) in [-1, 1]."""
    (batch_size, crop_size), (view_count, tap_count) = pixels.shape[:2], tables.taps.shape
    out = pixels.new_empty((view_count * batch_size, size, size, 3), dtype=dtype)
    views_kernel[triton.cdiv(size * size * 3, _BLOCK_SIZE), batch_size, view_count](
        pixels.contiguous(),
        *tables,
        out,
        crop_size,
        size,
        TAPS=tap_count,
        BLOCK_SIZE=_BLOCK_SIZE,
        enable_fp_fusion=True,
    )
    return out.permute(0, 3, 1, 2)


@triton.jit
def _reflect_index(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return size - 1 - tl.abs(size - 1 - tl.abs(index))


@triton.jit(do_not_specialize=["crop_size", "size"])
def views_kernel(
    pixels_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    geometry_ptr: tl.tensor,
    out_ptr: tl.tensor,
    crop_size: tl.tensor,
    size: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    image, view = tl.program_id(1).to(tl.int64), tl.program_id(2)
    mask = index < size * size * 3
    shift, is_rotated = tl.load(geometry_ptr + 2 * view), tl.load(geometry_ptr + 2 * view + 1) != 0
    y, x = index // (3 * size), index // 3 % size
    y, x = tl.where(is_rotated, size - 1 - y, y), tl.where(is_rotated, size - 1 - x, x)
    accumulator = tl.zeros((BLOCK_SIZE,), tl.float32)
    for dy in range(TAPS):
        row = image * crop_size + shift + _reflect_index(y + dy - TAPS // 2, size)
        for dx in range(TAPS):
            column = shift + _reflect_index(x + dx - TAPS // 2, size)
            offsets = (row * crop_size + column) * 3 + index % 3
            weight = tl.load(taps_ptr + view * TAPS + dy) * tl.load(taps_ptr + view * TAPS + dx)
            accumulator += weight * tl.load(pixels_ptr + offsets, mask=mask, other=0).to(tl.float32)
    first_offset = (view * tl.num_programs(1) + image) * size * size * 3
    tl.store(out_ptr + first_offset + index, accumulator * (2 / 255) - 1, mask=mask)
