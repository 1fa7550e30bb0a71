"""Fills Triton's disk cache from several processes, since its front end holds the GIL."""

import json
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from hfi.common.cores import count_usable_cores
from hfi.kernels.conv_shape import ConvShape
from hfi.kernels.cuda.conv.autotuner import create_random_layer
from hfi.kernels.cuda.conv.selection import ALGORITHMS

_DEVICE_BYTES_PER_PROCESS = 2**31  # a CUDA context, cuDNN, cuBLAS and one small layer
_MAX_PROCESS_COUNT = 16
_SIZE_PERIOD = 32  # a kernel's variant depends on the image size only modulo this


def precompile_kernels(candidates: Iterable[tuple[ConvShape, str]], device: torch.device) -> None:
    """Compile each (layer, algorithm name). Failures recur in the autotuner, which logs them."""
    tasks = sorted({(name, _shrink_image(shape)) for shape, name in candidates})
    free_bytes, _ = torch.cuda.mem_get_info(device)
    process_count = min(
        count_usable_cores(), free_bytes // _DEVICE_BYTES_PER_PROCESS, _MAX_PROCESS_COUNT
    )
    if process_count < 2:
        return

    def run_worker(index: int) -> None:
        command = [sys.executable, "-P", "-m", __name__, str(device)]
        own_tasks = json.dumps(tasks[index::process_count])
        subprocess.run(command, input=own_tasks, text=True, capture_output=True)

    with ThreadPoolExecutor(process_count) as pool:
        list(pool.map(run_worker, range(min(process_count, len(tasks)))))


def _shrink_image(shape: ConvShape) -> ConvShape:
    height, width = (_SIZE_PERIOD + size % _SIZE_PERIOD for size in (shape.height, shape.width))
    return shape._replace(height=height, width=width)


def _compile_tasks(device: torch.device) -> None:
    torch.cuda.set_device(device)
    for name, fields in json.load(sys.stdin):
        shape = ConvShape(*fields)
        conv, inputs = create_random_layer(shape, 1, device)
        with suppress(Exception):
            conv.run_conv(ALGORITHMS[name], shape, inputs)


if __name__ == "__main__":
    _compile_tasks(torch.device(sys.argv[1]))
