"""Creates the temporary files of one benchmark case: input images and seeded weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from hfi.benchmarks.inputs import create_seeded_store, list_image_files, save_seeded_ensemble
from hfi.benchmarks.latency.case import BenchmarkCase
from hfi.models.probes import create_probe_images
from hfi.models.registry import DEFAULT_ENSEMBLE, ModelSource, resolve_sources


@contextmanager
def build_case(
    source: ModelSource,
    size: int,
    device: str,
    precision: str,
    *,
    distance: str,
    lowpass: str,
    seeded: bool,
    artifacts: str | None,
    files: Path | None,
) -> Iterator[BenchmarkCase]:
    with TemporaryDirectory(prefix="hfi-bench-") as name:
        temporary_directory = Path(name)
        case = BenchmarkCase(
            source.label, size, distance, lowpass, device, precision, seeded, artifacts,
            temporary_directory, _get_or_create_image_files(files, temporary_directory),
        )  # fmt: skip
        if seeded:
            sources = source, *resolve_sources(DEFAULT_ENSEMBLE)
            ae, *ensemble = save_seeded_ensemble(sources, temporary_directory)
            store = create_seeded_store(temporary_directory, distance)
            case = replace(case, ae=ae, artifacts=str(store.path), ensemble=tuple(ensemble))
        yield case


def _get_or_create_image_files(
    image_directory: Path | None, temporary_directory: Path
) -> tuple[str, ...]:
    """Return the images in `image_directory`, or else synthetic 4:3 JPEGs of one megapixel."""
    if image_directory is not None:
        return list_image_files(image_directory)
    paths = [temporary_directory / f"{i}.jpg" for i in range(8)]
    for path, pixels in zip(paths, create_probe_images(1152, len(paths)).numpy(), strict=True):
        Image.fromarray(pixels[:864]).save(path, quality=90)
    return tuple(map(str, paths))
