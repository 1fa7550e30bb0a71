"""2x2 max pooling."""

import triton
import triton.language as tl
from torch import Tensor

from hfi.kernels.cuda.layout import allocate_feature_map

_BLOCK_SIZE = 2048


def apply_max_pool(x: Tensor) -> Tensor:
    """An odd last row or column is dropped."""
    batch_size, channels, height, width = x.shape
    out = allocate_feature_map(x, channels, height // 2, width // 2)
    max_pool_kernel[triton.cdiv(out[0].numel(), _BLOCK_SIZE), batch_size](
        x, out, height, width, CHANNELS=channels, BLOCK_SIZE=_BLOCK_SIZE, enable_fp_fusion=True
    )
    return out


@triton.jit(do_not_specialize=["height", "width"])
def max_pool_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    image = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    out_size = (height // 2) * (width // 2) * CHANNELS
    pixel, mask = index // CHANNELS, index < out_size
    row, column = pixel // (width // 2) * 2, pixel % (width // 2) * 2
    pointers = x_ptr + ((image * height + row) * width + column) * CHANNELS + index % CHANNELS
    y = tl.load(pointers, mask=mask)
    for i in tl.static_range(1, 4):
        neighbor = tl.load(pointers + (i // 2 * width + i % 2) * CHANNELS, mask=mask)
        y = tl.maximum(y, neighbor, propagate_nan=tl.PropagateNan.ALL)
    tl.store(out_ptr + image * out_size + index, y, mask=mask)
