"""The candidate algorithms, and the choice among them from a table of timings."""

from collections.abc import Mapping

from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.base import Algorithm
from hfi.kernels.cuda.conv.cudnn import Cudnn
from hfi.kernels.cuda.conv.implicit_gemm import ImplicitGemm
from hfi.kernels.cuda.conv.narrow import NarrowInput, NarrowOutput
from hfi.kernels.cuda.conv.winograd import Winograd
from hfi.kernels.winograd import FP16_TILE_SIZES

ALGORITHMS: dict[str, Algorithm] = {
    algorithm.name: algorithm
    for algorithm in (
        Cudnn(),
        ImplicitGemm(block_h=16, block_w=16, block_c=128, num_warps=8, num_stages=3),
        ImplicitGemm(block_h=8, block_w=16, block_c=128, num_warps=4, num_stages=3),
        ImplicitGemm(block_h=8, block_w=16, block_c=64, num_warps=4, num_stages=4),
        *map(Winograd, FP16_TILE_SIZES),
        NarrowInput(),
        NarrowOutput(),
    )
}

# Layer -> the batch size that was timed -> algorithm -> seconds. Rejected algorithms are absent.
Timings = Mapping[str, Mapping[str, Mapping[str, float]]]


def list_tuned_batch_sizes(max_batch_size: int) -> list[int]:
    """2, 8, 32 and the maximum. Each stands for the class of batch sizes up to it."""
    return [*(size for size in (2, 8, 32) if 2 * size < max_batch_size), max_batch_size]


def select_algorithm(
    timings: Timings, shape: ConvShape, batch_size: int, max_tile_size: int
) -> Algorithm:
    """The fastest algorithm whose Winograd tile is at most `max_tile_size`."""
    by_batch_size = timings[str(shape)]
    tuned_sizes = sorted(map(int, by_batch_size))
    tuned_size = next((size for size in tuned_sizes if size >= batch_size), tuned_sizes[-1])
    seconds = by_batch_size[str(tuned_size)]
    allowed = (name for name in seconds if ALGORITHMS[name].winograd_tile_size <= max_tile_size)
    return ALGORITHMS[min(allowed, key=seconds.__getitem__)]
