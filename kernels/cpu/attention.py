"""Single-head attention, computed in blocks of queries so that the logits' memory is bounded."""

import numpy as np

from hfi.kernels.cpu.cache import compile_kernel
from hfi.kernels.cpu.gemm import BLOCK_ROWS, PANEL_WIDTH, run_gemm
from hfi.kernels.cpu.simd import LANES, Floats, exp, load, maximum, splat, store

QUERY_BLOCK_SIZE = 16 * BLOCK_ROWS
_BLOCK_K = 512  # tokens per GEMM call, so that a panel of their values fits in L2


def compute_scratch_length(key_count: int, channels: int) -> int:
    return (
        QUERY_BLOCK_SIZE * (key_count + channels + 2 * PANEL_WIDTH + 2 * LANES)
        + QUERY_BLOCK_SIZE
        + LANES
    )


@compile_kernel
def compute_attention(
    queries: Floats,
    keys: Floats,
    values: Floats,
    out: Floats,
    token_count: int,
    channels: int,
    first_query: int,
    scratch: Floats,
) -> None:
    """Compute QUERY_BLOCK_SIZE rows of softmax(queries @ keys) @ values, from `first_query`.

    `queries` and `out` are (tokens, channels), of one image. With the tokens padded to whole
    panels, `keys` is the panels of (channels, tokens) and `values` those of (tokens, channels).
    """
    padded_count = -(-token_count // PANEL_WIDTH) * PANEL_WIDTH
    query_count = min(QUERY_BLOCK_SIZE, token_count - first_query)
    logit_stride, query_stride = padded_count + LANES, channels + LANES
    query_offset = QUERY_BLOCK_SIZE * logit_stride
    output_offset = query_offset + QUERY_BLOCK_SIZE * query_stride
    sum_offset = output_offset + QUERY_BLOCK_SIZE * PANEL_WIDTH
    reduce_offset = sum_offset + QUERY_BLOCK_SIZE
    for i in range(query_count):
        for c in range(0, channels, LANES):
            store(
                scratch,
                query_offset + i * query_stride + c,
                load(queries, (first_query + i) * channels + c),
            )
    for t in range(0, padded_count, PANEL_WIDTH):
        run_gemm(scratch, query_offset, query_stride, keys, t * channels,
                 scratch, t, logit_stride, query_count, channels, np.bool_(False))  # fmt: skip
    for i in range(query_count):
        scratch[i * logit_stride + token_count : i * logit_stride + padded_count] = -np.inf
        maxima, row_sum = splat(-np.inf), splat(0)
        for t in range(i * logit_stride, i * logit_stride + padded_count, LANES):
            maxima = maximum(maxima, load(scratch, t))
        store(scratch, reduce_offset, maxima)
        row_max = scratch[reduce_offset : reduce_offset + LANES].max()
        for t in range(i * logit_stride, i * logit_stride + padded_count, LANES):
            weight = exp(load(scratch, t) - row_max)
            store(scratch, t, weight)
            row_sum = row_sum + weight
        store(scratch, reduce_offset, row_sum)
        scratch[sum_offset + i] = scratch[reduce_offset : reduce_offset + LANES].sum()
    for panel in range(0, channels, PANEL_WIDTH):
        for t in range(0, padded_count, _BLOCK_K):
            run_gemm(scratch, t, logit_stride, values, panel * padded_count + t * PANEL_WIDTH,
                     scratch, output_offset, np.intp(PANEL_WIDTH),
                     query_count, min(_BLOCK_K, padded_count - t), t > 0)  # fmt: skip
        for i in range(query_count):
            for c in range(0, min(PANEL_WIDTH, channels - panel), LANES):
                weighted_mean = (
                    load(scratch, output_offset + i * PANEL_WIDTH + c) / scratch[sum_offset + i]
                )
                store(out, (first_query + i) * channels + panel + c, weighted_mean)
