"""Measures the host's CPU time for one verdict, with a simulated backend that never waits.

usage: python -m hfi.benchmarks.host DIRECTORY
"""

import sys
from collections.abc import Callable, Sequence

import torch
from PIL import Image

from hfi import Engine
from hfi.benchmarks.cpu_time import CpuTime, measure_cpu_time
from hfi.benchmarks.simulated import SimulatedBackend
from hfi.inputs.discovery import find_image_files

_MIN_CALL_COUNT = 200  # for enough samples of the GIL's state


def decode_file(file: str) -> None:
    with Image.open(file) as image:
        image.load()


def measure_mean_time(function: Callable[[str], object], files: Sequence[str]) -> CpuTime:
    """Return the time for one file, after a pass that compiles the kernels and reads the files."""

    def process_files(files: Sequence[str]) -> None:
        for file in files:
            function(file)

    process_files(files)
    repeated_files = list(files) * -(-_MIN_CALL_COUNT // len(files))
    total = measure_cpu_time(lambda: process_files(repeated_files))
    return CpuTime(*(seconds / len(repeated_files) for seconds in total))


def main(files: Sequence[str]) -> None:
    if not files:
        sys.exit("expected a directory that contains images; found no image")
    torch.set_num_threads(1)  # idle OpenMP threads spin, which would count as CPU time
    with Engine(method="symmetry", backend=[SimulatedBackend(slowdown=0)]) as engine:
        verdict = measure_mean_time(engine.score, files)
    decoding = measure_mean_time(decode_file, files)
    print(
        f"means of {len(files)} files, in ms of one core: "
        f"decoding {1000 * decoding.total_seconds:.1f}, "
        f"other {1000 * (verdict.total_seconds - decoding.total_seconds):.1f}, "
        f"of which with the GIL {1000 * (verdict.gil_seconds - decoding.gil_seconds):.1f}"
    )


if __name__ == "__main__":
    main(list(find_image_files(sys.argv[1:])))
