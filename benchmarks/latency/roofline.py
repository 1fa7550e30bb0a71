"""The FLOP count of one sample, and the machine's peak FLOP/s."""

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from hfi.benchmarks.latency.case import BenchmarkCase
from hfi.common.precision import PRECISIONS
from hfi.runtime.profiling import measure_best_time


def measure_peak_flops(case: BenchmarkCase) -> float:
    """Return the higher FLOP/s of a large matrix product and a large convolution in torch."""
    n, dtype = 2048 if case.device == "cpu" else 8192, PRECISIONS[case.precision].dtype
    matrix = torch.randn(n, n, device=case.device, dtype=dtype)
    x, weight = (
        matrix.new_empty(shape).normal_().contiguous(memory_format=torch.channels_last)
        for shape in ((n // 2048, 512, 128, 128), (512, 512, 3, 3))
    )
    matmul_seconds, _ = measure_best_time(matrix.device, torch.matmul, matrix, matrix, repeats=6)
    conv_seconds, y = measure_best_time(matrix.device, F.conv2d, x, weight, repeats=6)
    return float(max(2 * n**3 / matmul_seconds, 2 * y.numel() * 512 * 9 / conv_seconds))


def count_sample_flops(case: BenchmarkCase) -> int:
    """Count the FLOPs of one HFI sample as diffusers computes it, without rewrites or Winograd."""
    module = case.load_diffusers_distance().to("meta")
    x = torch.empty(2, 3, case.size, case.size, device="meta")
    with FlopCounterMode(display=False) as counter:
        module(x)
    return int(counter.get_total_flops())
