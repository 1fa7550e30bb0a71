"""Runs the GPU tests, the autotuner and the benchmark offline, and writes one report as it goes.

In a clone, with pytest installed: python -m hfi.benchmarks.gpu_report [OUTPUT_DIRECTORY]
"""

import argparse
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import torch

_TEST_FILES = [
    "tests/kernels/test_ops.py",
    "tests/kernels/cuda/conv/test_algorithms.py",
    "tests/kernels/cuda/conv/test_autotuner.py",
    "tests/engine/backends/test_gpu.py",
]


def list_steps(output_directory: Path) -> dict[str, list[str]]:
    """Each section's title and command. The first benchmark runs the autotuner."""
    bench = [str(Path(sys.executable).with_name("hfi-bench")), "--seeded", "--rounds", "10"]
    return {
        "GPU": ["nvidia-smi"],
        "HFI at 512 px": [
            *bench,
            *("--batch", "1", "8", "--out", str(output_directory / "512")),
            *("--only", "engine, torch", "diffusers, eager", "max-autotune"),
        ],
        "The verdict's 128 px passes": [
            *bench,
            *("--size", "128", "--batch", "96", "--out", str(output_directory / "128")),
            *("--only", "engine, torch"),
        ],
        "Tests": [sys.executable, "-m", "pytest", "-q", *_TEST_FILES],
    }


def run_step(title: str, command: Sequence[str], report: IO[str]) -> int:
    """Append the command's output to `report` and to stdout, and return its exit code."""

    def write_text(text: str) -> None:
        for stream in (report, sys.stdout):
            print(text, end="", file=stream, flush=True)

    write_text(f"## {title}\n\n```\n$ {shlex.join([Path(command[0]).name, *command[1:]])}\n")
    start_time = time.monotonic()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        for line in process.stdout or ():
            write_text(line)
    seconds = time.monotonic() - start_time
    write_text(f"```\n\nExit code {process.returncode} after {seconds:.0f} s.\n\n")
    return process.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, nargs="?", default=Path("hfi-bench"))
    output_directory = parser.parse_args().output_directory
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device: run `hfi doctor` for the cause")
    if not Path(_TEST_FILES[0]).exists():
        parser.error(f"{_TEST_FILES[0]} does not exist: run this from the root of a clone")
    output_directory.mkdir(parents=True, exist_ok=True)
    with (output_directory / "report.md").open("w", encoding="utf-8") as report:
        exit_codes = [run_step(*step, report) for step in list_steps(output_directory).items()]
    return int(any(exit_codes))


if __name__ == "__main__":
    sys.exit(main())
