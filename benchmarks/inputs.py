"""The images and the seeded weights that the benchmarks of `hfi-bench` share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from hfi.common.artifact_store import ArtifactStore
from hfi.config import Config
from hfi.inputs.discovery import find_image_files
from hfi.models import storage
from hfi.models.probes import create_probe_images
from hfi.models.registry import ModelSource
from hfi.models.seeded import create_seeded_vgg, save_seeded_autoencoder

DEFAULT_SIZE = 512


def list_image_files(directory: Path) -> tuple[str, ...]:
    if not (files := tuple(find_image_files([directory]))):
        raise ValueError(f"--files must contain image files; got none in {directory}")
    return files


def create_arrays(size: int | None) -> list[NDArray[np.uint8]]:
    """Return distinct synthetic images that are large enough for a verdict and a crop of `size`."""
    return list(create_probe_images(max(size or 0, DEFAULT_SIZE), 16).numpy())


def save_seeded_ensemble(sources: Sequence[ModelSource], directory: Path) -> tuple[str, ...]:
    """Return the paths of diffusers models with the architectures of `sources`."""
    return tuple(
        str(save_seeded_autoencoder(source.architecture, directory / f"seed-{seed}", seed))
        for seed, source in enumerate(sources)
    )


def create_seeded_store(directory: Path, distance: str) -> ArtifactStore:
    """Return a new store with `distance` and the verdict's distance, both on a seeded VGG."""
    store = ArtifactStore(directory / "artifacts")
    for name in {Config.distance, distance}:
        storage.load_distance(store, name, create_seeded_vgg)
    return store


@contextmanager
def create_seeded_artifacts(config: Config) -> Iterator[Path]:
    """Yield a temporary artifact directory with seeded weights under the registered names.

    As paths, the models would lose their registered crop sizes and hypotheses.
    """
    with TemporaryDirectory(prefix="hfi-bench-") as name:
        store = create_seeded_store(Path(name), config.distance)
        paths = save_seeded_ensemble(config.sources, Path(name))
        for source, path in zip(config.sources, paths, strict=True):
            storage.load_autoencoder(store, ModelSource(source.label, path))
            entry = store.get_entry("models", path) or {}
            store.set_entry("models", source.label, entry | {"source": source.get_version_key()})
        yield store.path
