"""Writes the hard negatives as PNG files. The module's name is part of the documented command.

usage: python -m hfi.benchmarks.innocents REAL_DIRECTORY OUTPUT_DIRECTORY [SEED]
"""

import sys
from pathlib import Path

from hfi.benchmarks.accuracy.hard_negatives import generate_hard_negatives

if __name__ == "__main__":
    real_directory, output_directory, *seeds = sys.argv[1:]
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    real_paths = sorted(Path(real_directory).iterdir())
    for name, image in generate_hard_negatives(real_paths, seed=int(*seeds)):
        image.save(Path(output_directory, f"{name}.png"))
