"""Matches an image's grain against the periodic pattern that a decoder leaves in its 8x8 px cells.

The mean of each grain feature is periodic in the cell, so it has harmonics at multiples of 1/8
cycle per generated pixel. A template is a matched filter on those harmonics. It only proposes
hypotheses, and is no evidence.

Harmonics and templates are complex (..., features, 9, 5), for the vertical and horizontal
harmonic numbers. Coordinates are continuous: the first pixel's center is at 0.5.
"""

from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hfi.detection.tiles import Box, Pixels
from hfi.inputs.decoded_image import GRID_SIZE
from hfi.kernels.cpu.grain import FEATURE_COUNT, MARGIN, compute_grain_features

Harmonics = NDArray[np.complex64]
Planes = NDArray[np.float32]
# "lossy" templates use the luma features alone, since codecs discard the chroma's grain.
TemplateKind = Literal[
    "cropped_lossless", "cropped_lossy", "downscaled_lossless", "downscaled_lossy", "enlarged"
]

TEMPLATES_PATH = Path(__file__).with_name("grain_templates.npz")  # from benchmarks/fit_grain.py
VERTICAL_HARMONICS, HORIZONTAL_HARMONICS = np.arange(-4, 5), np.arange(5)
# The rest of the first column is the constant term and the conjugates of other harmonics.
_IS_INDEPENDENT_HARMONIC = (HORIZONTAL_HARMONICS > 0) | (VERTICAL_HARMONICS[:, None] > 0)
# The number of features of each plane. Those of a chroma plane are the first of the luma plane's.
PLANE_FEATURE_COUNTS = FEATURE_COUNT, 15, 15
# RGB -> luma and two chroma planes. The luma's low gain suppresses smooth regions, in which
# compression leaves only its own artifacts.
_PLANE_WEIGHTS = np.array(
    [[0.075, 0.147, 0.028], [-0.299, -0.587, 0.886], [0.701, -0.587, -0.114]], np.float32
)
_TAPER_PIXELS = 12
# Frequency offsets in cycles per image. Away from a harmonic, the spectrum is only noise.
_NOISE_OFFSETS = 3.5, -5.5
_MAX_FREQUENCY = 0.8  # cycles per pixel. A higher one aliases to the image's low frequencies
# JPEG's blocks and WebP's macroblocks repeat with this period in the stored pixels.
CODEC_PERIOD = 16


@cache
def load_templates(kind: TemplateKind) -> Harmonics:
    """Return (decoders, features, 9, 5)."""
    with np.load(TEMPLATES_PATH) as templates:
        return np.asarray(templates[kind])


def get_center_box(pixels: Pixels, max_side: int) -> Box:
    """Return a centered box of whole codec periods, with MARGIN around it."""
    height, width = (
        min(length - 2 * MARGIN, max_side) // CODEC_PERIOD * CODEC_PERIOD
        for length in pixels.shape[:2]
    )
    left, top = (pixels.shape[1] - width) // 2, (len(pixels) - height) // 2
    return left, top, left + width, top + height


def crop_with_margin(pixels: Pixels, box: Box) -> Pixels:
    """Return the pixels whose features cover `box`."""
    left, top, right, bottom = box
    return pixels[top - MARGIN : bottom + MARGIN, left - MARGIN : right + MARGIN]


def compute_taper(length: int) -> Planes:
    """Return a window that keeps the image's low frequencies from leaking into the harmonics."""
    centers = np.arange(length, dtype=np.float32) + 0.5
    return np.asarray(np.minimum(np.minimum(centers, centers[::-1]) / _TAPER_PIXELS, 1))


def _compute_plane(pixels: Pixels, index: int) -> Planes:
    return np.ascontiguousarray(pixels @ _PLANE_WEIGHTS[index], np.float32)


def compute_luma_profiles(pixels: Pixels) -> tuple[Planes, Planes]:
    """Return the luma features' sums over each column and over each row, less MARGIN."""
    no_maps = np.empty((0, 0, 0), np.float32)
    column_sums, row_sums = compute_grain_features(_compute_plane(pixels, 0), no_maps)
    return column_sums, row_sums


def compute_feature_maps(pixels: Pixels) -> Planes:
    """(H, W, 3) -> (features, H - 2 * MARGIN, W - 2 * MARGIN), each with a mean of 0."""
    height, width = (length - 2 * MARGIN for length in pixels.shape[:2])
    maps = np.empty((sum(PLANE_FEATURE_COUNTS), height, width), np.float32)
    maps_by_plane = np.split(maps, np.cumsum(PLANE_FEATURE_COUNTS[:-1]))
    for index, plane_maps in enumerate(maps_by_plane):
        column_sums, _ = compute_grain_features(_compute_plane(pixels, index), plane_maps)
        plane_maps -= column_sums[: len(plane_maps)].sum(1)[:, None, None] / (height * width)
    return maps


def measure_harmonics(
    pixels: Pixels, scale: tuple[float, float] = (1, 1)
) -> tuple[Harmonics, Harmonics]:
    """Return the harmonics, and (4, features, 9, 5) samples of the noise near them.

    `scale` is the generated width and height over the stored ones.
    """

    def create_basis(axis: int, length: int, harmonic_numbers: NDArray[Any]) -> Harmonics:
        """Return (length, offsets * harmonics)."""
        centers = np.arange(length)[:, None, None] + 0.5
        cycles = (centers + MARGIN) * scale[axis] * harmonic_numbers / GRID_SIZE
        # Straight edges make the spectrum noisier on an axis, so those samples stay on it.
        cycles = cycles + centers / length * np.outer([0, *_NOISE_OFFSETS], harmonic_numbers != 0)
        waves = np.exp(-2j * np.pi * cycles).reshape(length, -1)
        return np.asarray(waves * compute_taper(length)[:, None] / length**0.5, np.complex64)

    maps = compute_feature_maps(pixels)
    _, height, width = maps.shape
    horizontal_basis = create_basis(0, width, HORIZONTAL_HARMONICS).view(np.float32)
    rows = (maps @ horizontal_basis).view(np.complex64)
    spectrum = create_basis(1, height, VERTICAL_HARMONICS).T @ rows
    spectrum = spectrum.reshape(len(maps), 3, 9, 3, 5).transpose(1, 3, 0, 2, 4)
    return spectrum[0, 0], spectrum[1:, 1:].reshape(4, *spectrum.shape[2:])


def shift_harmonics(harmonics: Harmonics, left: float, top: float) -> Harmonics:
    """Return the harmonics of a crop at (`left`, `top`), relative to the whole image's edge."""
    cycles = (VERTICAL_HARMONICS[:, None] * top + HORIZONTAL_HARMONICS * left) / GRID_SIZE
    return np.asarray(harmonics * np.exp(-2j * np.pi * cycles), np.complex64)


def apply_templates(templates: Harmonics, harmonics: Harmonics) -> Harmonics:
    """Return (templates, ..., 9, 5): each harmonic's match, whose real parts sum to the score."""
    harmonics = harmonics[..., : templates.shape[1], :, :]
    weights = templates.conj() * _IS_INDEPENDENT_HARMONIC
    return np.asarray(np.einsum("tfyx,...fyx->t...yx", weights, harmonics))


def score_phases(matches: Harmonics, phase_count: int = GRID_SIZE) -> Planes:
    """(..., 9, 5) -> (..., y, x): the score if the grid starts at (x, y) / `phase_count` cells."""
    vertical, horizontal = (
        np.exp(2j * np.pi * np.outer(np.arange(phase_count), numbers) / phase_count)
        for numbers in (VERTICAL_HARMONICS, HORIZONTAL_HARMONICS)
    )
    return np.asarray((vertical @ matches @ horizontal.T).real, np.float32)


def locate_frequencies(
    frequencies: NDArray[Any], fft_length: int, start: int, length: int
) -> tuple[NDArray[np.int64], Harmonics]:
    """Return the nearest bin of each frequency, and the factor that gives it the exact phase.

    The transform is of `length` pixels from `start`, zero-padded to `fft_length`. The phase is
    exact at their center, and relative to the image's edge. Above _MAX_FREQUENCY, the factor is 0.
    """
    bins = np.rint(frequencies * fft_length).astype(np.int64)
    cycles = bins / fft_length * (length - 1) / 2 - frequencies * (start + length / 2)
    factors = np.exp(2j * np.pi * cycles) * (np.abs(frequencies) <= _MAX_FREQUENCY)
    return bins, factors.astype(np.complex64)
