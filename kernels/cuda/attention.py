"""One attention head. At a head size of 512 there is no flash kernel, and cuBLAS is faster."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor


def compute_attention(queries: Tensor, tokens: Tensor) -> Tensor:
    """Both are (N, T, C), and `tokens` are the keys and the values. The logits are FP32."""
    if queries.dtype == torch.float32:  # torch.bmm would follow the host program's TF32 setting
        heads = queries[:, None], tokens[:, None], tokens[:, None]
        return F.scaled_dot_product_attention(*heads, scale=1.0)[:, 0]
    if queries.is_cuda:
        logits = torch.bmm(queries, tokens.mT, out_dtype=torch.float32)
    else:  # in Triton's interpreter: only CUDA has `out_dtype`
        logits = torch.bmm(queries.float(), tokens.float().mT)
    batch_size, token_count, _ = logits.shape
    probabilities = torch.empty_like(logits, dtype=queries.dtype)
    block_size = triton.next_power_of_2(token_count)
    softmax_kernel[(batch_size * token_count,)](
        logits, probabilities, token_count,
        BLOCK_SIZE=block_size, num_warps=min(max(block_size // 512, 1), 16), enable_fp_fusion=True,
    )  # fmt: skip
    return torch.bmm(probabilities, tokens)


@triton.jit
def softmax_kernel(
    logits_ptr: tl.tensor, out_ptr: tl.tensor, column_count: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK_SIZE)
    offsets, mask = tl.program_id(0).to(tl.int64) * column_count + column, column < column_count
    logits = tl.load(logits_ptr + offsets, mask=mask, other=float("-inf"))
    numerators = tl.exp(logits - tl.max(logits, 0))
    tl.store(out_ptr + offsets, numerators * (1 / tl.sum(numerators, 0)), mask=mask)
