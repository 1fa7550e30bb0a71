"""Fits the grain templates, which propose original sizes and alignments.

usage: python -m hfi.benchmarks.fit_grain OUTPUT.npz DIRECTORY...

Each directory holds lossless images of one decoder, at their generated size or cropped on the
grid. They are cropped, resized and compressed at random, and each harmonic gets Fisher's
discriminant between the true alignment and noise.
"""

import sys
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hfi.detection.hypotheses.alignment import remove_block_pattern
from hfi.detection.hypotheses.grain import (
    HORIZONTAL_HARMONICS,
    PLANE_FEATURE_COUNTS,
    VERTICAL_HARMONICS,
    Harmonics,
    TemplateKind,
    measure_harmonics,
    shift_harmonics,
)
from hfi.detection.tiles import Pixels
from hfi.inputs.decoded_image import GRID_SIZE

_SAMPLE_SIZE = 512
# For each kind, the range of the scale factor and the codec of each random copy of a sample. A
# lossless copy has a much stronger grain, which reduces the estimation error.
_CONDITIONS: dict[TemplateKind, tuple[tuple[float, float], tuple[str | None, ...]]] = {
    "cropped_lossless": ((1, 1), (None,)),
    "cropped_lossy": ((1, 1), ("JPEG", "JPEG")),
    "downscaled_lossless": ((0.6, 1), (None,)),
    "downscaled_lossy": ((0.6, 1), (None, "WEBP", "JPEG")),
    "enlarged": ((1, 1.8), (None, "JPEG")),
}
_MIN_QUALITY, _MAX_QUALITY = 80, 95
_RIDGE = 0.3  # relative to each feature's noise variance
# The weight of the variation between images in the covariance; the rest is the noise's.
_RESIDUAL_WEIGHT = 0.5
_MIN_SHRINKAGE_FACTOR = 0.05


class Samples(NamedTuple):
    harmonics: Harmonics  # (samples, features, 9, 5)
    noise: Harmonics  # (samples, 4, features, 9, 5)


def measure_samples(
    images: Sequence[Pixels], kind: TemplateKind, rng: np.random.Generator
) -> Samples:
    scale_range, codecs = _CONDITIONS[kind]
    feature_count = PLANE_FEATURE_COUNTS[0] if kind.endswith("lossy") else None
    harmonics, noise = zip(
        *(
            _measure_random_copy(part, rng.uniform(*scale_range), codec, rng)
            for image in images
            for part in _split_image(image)
            for codec in codecs
        ),
        strict=True,
    )
    return Samples(np.array(harmonics)[:, :feature_count], np.array(noise)[:, :, :feature_count])


def fit_templates(samples_by_decoder: Sequence[Samples], kind: TemplateKind) -> Harmonics:
    """Return (decoders, features, 9, 5). All decoders share one covariance for each harmonic."""

    def compute_covariance(samples: Harmonics) -> Harmonics:
        columns = samples.reshape(-1, *samples.shape[-3:]).transpose(2, 3, 1, 0)
        return np.asarray(columns @ columns.conj().swapaxes(2, 3) / columns.shape[3])

    noise = np.concatenate([samples.noise for samples in samples_by_decoder])
    residuals = np.concatenate([s.harmonics - s.harmonics.mean(0) for s in samples_by_decoder])
    noise_covariance = compute_covariance(noise)
    covariance = noise_covariance + _RESIDUAL_WEIGHT * (
        compute_covariance(residuals) - noise_covariance
    )
    precision = np.linalg.inv(covariance + _RIDGE * noise_covariance * np.eye(noise.shape[2]))
    noise_energy = np.einsum("yxij,yxji->yx", precision, covariance).real
    templates = []
    for samples in samples_by_decoder:
        mean = samples.harmonics.mean(0)
        template = np.einsum("yxij,jyx->iyx", precision, mean)
        # Shrink each harmonic by the part of its energy that is estimation error.
        error_fraction = (
            noise_energy / len(samples.harmonics) / (template.conj() * mean).sum(0).real
        )
        templates.append(template * (1 - error_fraction).clip(_MIN_SHRINKAGE_FACTOR))
    if kind.startswith("cropped"):  # without resampling, harmonics 4 and -4 are one
        vertical, horizontal = (
            np.where(abs(numbers) == 4, 0.5, 1)
            for numbers in (VERTICAL_HARMONICS, HORIZONTAL_HARMONICS)
        )
        return np.asarray(templates * np.outer(vertical, horizontal), np.complex64)
    return np.asarray(templates, np.complex64)


def _split_image(image: Pixels) -> Iterator[Pixels]:
    """Yield grid-aligned parts of about _SAMPLE_SIZE, so that all samples have similar weight."""
    row_count, column_count = (max(round(side / _SAMPLE_SIZE), 1) for side in image.shape[:2])
    height = image.shape[0] // row_count // GRID_SIZE * GRID_SIZE
    width = image.shape[1] // column_count // GRID_SIZE * GRID_SIZE
    for row, column in np.ndindex(row_count, column_count):
        yield image[row * height : (row + 1) * height, column * width : (column + 1) * width]


def _measure_random_copy(
    pixels: Pixels, scale: float, codec: str | None, rng: np.random.Generator
) -> tuple[Harmonics, Harmonics]:
    left, top = rng.integers(GRID_SIZE, size=2).tolist()
    height, width = (round(side / max(scale, 1)) for side in pixels.shape[:2])
    image = Image.fromarray(pixels[top:height, left:width])
    width, height = image.size
    if scale != 1:
        resampling = Image.Resampling.LANCZOS if rng.integers(2) else Image.Resampling.BICUBIC
        image = image.resize((round(width * scale), round(height * scale)), resampling)
    if codec:
        image.save(file := BytesIO(), codec, quality=int(rng.integers(_MIN_QUALITY, _MAX_QUALITY)))
        image = Image.open(file)
    scales = width / image.width, height / image.height
    harmonics, noise = measure_harmonics(np.asarray(image), scales)
    if codec and scale == 1:
        harmonics = remove_block_pattern(harmonics)
    return shift_harmonics(harmonics, left, top), noise


def main(output_path: str, *directories: str) -> None:
    rng = np.random.default_rng(0)
    images_by_decoder = [
        [np.asarray(Image.open(path).convert("RGB")) for path in sorted(Path(directory).iterdir())]
        for directory in directories
    ]
    templates: dict[str, Harmonics] = {
        kind: fit_templates(
            [measure_samples(images, kind, rng) for images in images_by_decoder], kind
        )
        for kind in _CONDITIONS
    }
    np.savez(output_path, allow_pickle=False, **templates)


if __name__ == "__main__":
    main(*sys.argv[1:])
