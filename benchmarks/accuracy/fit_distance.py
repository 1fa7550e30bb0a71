"""Fits the verdict's distance: Fisher's discriminant of the channels' log error ratios.

    python -m hfi.benchmarks.accuracy.fit_distance [TILES.npz]
    python -m hfi.benchmarks.accuracy.fit_distance NEW.npz --real DIR --sd2 DIR --sdxl DIR

It prints cross-validated figures and the weights. The first form uses measured tiles, by default
those that the shipped weights were fitted on. The second first measures tiles, and saves them.
Generated images must have their original size and grid.
"""

import argparse
from collections.abc import Iterator, Mapping
from io import BytesIO
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from hfi.backends.selection import select_backend
from hfi.common.artifact_store import ArtifactStore
from hfi.detection.evidence import crop_views
from hfi.detection.hypotheses.frame import Frame
from hfi.detection.tiles import Pixels, Tiling
from hfi.kernels.filters import View
from hfi.models import storage
from hfi.models.perceptual import VERDICT_DISTANCE, Discriminant
from hfi.models.registry import DEFAULT_ENSEMBLE, REGISTRY
from hfi.runtime.pipeline import Job, Pipeline

SHIPPED_TILES_PATH = Path(__file__).with_name("fitted_tiles.npz")
_CHANNEL_COUNT = 32  # the other channels are often inactive, so their log ratios are mostly noise
_RIDGE = 0.1  # relative to each channel's second moment
_FOLD_COUNT = 5
_REAL_TILE_COUNT, _GENERATED_TILE_COUNT = 3, 6  # per image
# (scale, JPEG quality). The distance is fitted on weak artifacts, since any finds strong ones.
_DEGRADATIONS = ((0.5, 85), (0.7, 85), (1, 50))


class Tiles(NamedTuple):
    """One element for each tile. The field names are the keys of the `.npz` file."""

    log_ratios: NDArray[Any]  # (tiles, 2, channels): against the moved and the turned view
    image_index: NDArray[np.int64]
    is_generated: NDArray[np.bool_]
    autoencoder: NDArray[np.str_]


def fit_weights(tiles: Tiles, mask: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Fit on the tiles in `mask`, and scale the real tiles' noise to the registry's value."""
    ratios = tiles.log_ratios.astype(float)
    real = ratios[mask & ~tiles.is_generated].reshape(-1, ratios.shape[-1])
    channels = np.square(real).mean(0).argsort()[:_CHANNEL_COUNT]
    # The second moment includes the mean, so a channel that is biased on real images is penalized.
    moment = real[:, channels].T @ real[:, channels] / len(real)
    effect = -ratios[mask & tiles.is_generated].mean((0, 1))
    weights = np.zeros_like(effect)
    weights[channels] = np.linalg.solve(
        moment + _RIDGE * np.diag(np.diag(moment)), effect[channels]
    )
    return np.asarray(weights * REGISTRY["sd2"].log_ratio_std / _compute_rms(real @ weights))


def cross_validate(tiles: Tiles, folds: NDArray[Any]) -> NDArray[np.float64]:
    """Return (tiles, 2): each tile's log ratios, with weights that were fitted without its fold."""
    ratios = np.empty(tiles.log_ratios.shape[:2])
    for fold in np.unique(folds):
        ratios[folds == fold] = tiles.log_ratios[folds == fold] @ fit_weights(tiles, folds != fold)
    return ratios


def print_report(tiles: Tiles) -> None:
    for name, folds in ("image", tiles.image_index % _FOLD_COUNT), ("family", tiles.autoencoder):
        ratios = cross_validate(tiles, folds)
        for label in np.unique(tiles.autoencoder):
            real = ratios[(tiles.autoencoder == label) & ~tiles.is_generated]
            generated = ratios[(tiles.autoencoder == label) & tiles.is_generated]
            print(
                f"{label}, cross-validated by {name}: "
                f"signal-to-noise ratio {-np.median(generated) / _compute_rms(real):.2f}; on real "
                f"tiles, mean {real.mean():+.4f}, RMS {_compute_rms(real):.4f}, correlation "
                f"{np.corrcoef(real.T)[0, 1]:.2f} ({len(generated)} generated, {len(real)} real)"
            )
    weights = fit_weights(tiles, np.ones(len(tiles.log_ratios), bool)).tolist()
    print({channel: round(weight, 4) for channel, weight in enumerate(weights) if weight})


def _compute_rms(values: NDArray[Any]) -> float:
    return float(np.sqrt(np.square(values).mean()))


@torch.inference_mode()
def measure_tiles(
    store: ArtifactStore, real_directory: Path, generated_directories: Mapping[str, Path]
) -> Tiles:
    """Measure each generated image with its own autoencoder. Real images alternate among them."""
    backend = select_backend("torch", "cpu", "fp32").create_backend(store)
    distance, image_indices = storage.load_distance(store, VERDICT_DISTANCE), count()
    head, real_paths, rows = distance.stages[1], sorted(real_directory.iterdir()), []
    assert isinstance(head, Discriminant)
    for offset, (label, directory) in enumerate(generated_directories.items()):
        autoencoder = storage.load_autoencoder(store, REGISTRY[label])
        tiling = Tiling(autoencoder.grid)
        pipeline = Pipeline(backend, Job(tiling.size, (View(),), (autoencoder,), distance))
        for paths, is_generated, tile_count in (
            (real_paths[offset :: len(generated_directories)], False, _REAL_TILE_COUNT),
            (sorted(directory.iterdir()), True, _GENERATED_TILE_COUNT),
        ):
            for path, index in zip(paths, image_indices, strict=False):
                for crops in islice(_iterate_degraded_views(path, index, tiling), tile_count):
                    x = pipeline.compute_views(torch.from_numpy(np.stack(crops)))
                    y = next(pipeline.reconstruct_images(x))
                    errors = head.compute_log_errors(
                        *pipeline.compute_features(x), *pipeline.compute_features(y)
                    )
                    rows.append(((errors[0] - errors[1:]).numpy(), index, is_generated, label))
    return Tiles(*map(np.array, zip(*rows, strict=True)))


def _iterate_degraded_views(path: Path, index: int, tiling: Tiling) -> Iterator[tuple[Pixels, ...]]:
    scale, quality = _DEGRADATIONS[index % len(_DEGRADATIONS)]
    with Image.open(path) as image:
        size = round(scale * image.width), round(scale * image.height)
        degraded = image.convert("RGB").resize(size, Image.Resampling.LANCZOS)
    degraded.save(file := BytesIO(), "JPEG", quality=quality)
    for tile in Frame.from_pixels(np.array(Image.open(file))).select_tiles(image.size, tiling):
        yield crop_views(tile, tiling)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("tiles", type=Path, nargs="?")
    for name in ("real", *DEFAULT_ENSEMBLE):
        parser.add_argument(f"--{name}", type=Path, metavar="DIR")
    options = vars(parser.parse_args())
    path, real_directory = options.pop("tiles"), options.pop("real")
    if real_directory or any(options.values()):
        if not (path and real_directory and all(options.values())):
            parser.error("measuring tiles requires an output file and all three directories")
        np.savez(path, **measure_tiles(ArtifactStore(), real_directory, options)._asdict())
    print_report(Tiles(**np.load(path or SHIPPED_TILES_PATH)))


if __name__ == "__main__":
    main()
