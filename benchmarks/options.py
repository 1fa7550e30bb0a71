"""Times every architecture, filter and distance against eager diffusers, on seeded weights.

usage: python -m hfi.benchmarks.options SIZE
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from hfi.backends.selection import select_backend
from hfi.benchmarks.latency.case import BenchmarkCase
from hfi.common.artifact_store import ArtifactStore
from hfi.kernels.filters import FILTERS
from hfi.models import storage
from hfi.models.perceptual import DISTANCES
from hfi.models.probes import create_probe_images
from hfi.models.registry import REGISTRY
from hfi.models.seeded import create_seeded_vgg, save_seeded_autoencoder

CASES = [
    *((ae, "gaussian", "lpips2") for ae in ("sd2", "kandinsky", "flux", "flux2")),
    *(("sd2", lowpass, "lpips2") for lowpass in FILTERS if lowpass != "gaussian"),
    *(("sd2", "gaussian", distance) for distance in DISTANCES if distance != "lpips2"),
]


def main(size: int, temporary_directory: Path) -> None:
    selection = select_backend("auto", "auto", "auto")
    pixels = create_probe_images(size).numpy()
    store = ArtifactStore(temporary_directory / "artifacts")
    device, precision = str(selection.device), selection.precision.name
    for ae, lowpass, distance in CASES:
        if not (path := temporary_directory / ae).exists():
            save_seeded_autoencoder(REGISTRY[ae].architecture, path)
        storage.load_distance(store, distance, create_seeded_vgg)
        case = BenchmarkCase(
            str(path),
            size,
            distance,
            lowpass,
            device,
            precision,
            True,
            str(store.path),
            temporary_directory,
        )
        diffusers_scorer = case.create_hfi_scorer(case.load_diffusers_distance().to(case.device))
        with case.create_engine(verdict=False) as engine:
            durations = []
            for _ in range(3):  # the first run is the warm-up
                start_time = time.perf_counter()
                score = engine.score(pixels).score[0]
                engine_end_time = time.perf_counter()
                error = abs(score - diffusers_scorer(pixels)[0])
                durations.append(
                    (engine_end_time - start_time, time.perf_counter() - engine_end_time)
                )
        engine_seconds, diffusers_seconds = np.mean(durations[1:], 0)
        speedup = diffusers_seconds / engine_seconds
        times = f"{engine_seconds:.3g} s against {diffusers_seconds:.3g} s, {speedup:.1f}x"
        print(f"{ae} {lowpass} {distance}: {times}, score error {error:.0e}", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        main(int(sys.argv[1]), Path(name))
