"""Candidate original sizes of a resized image. Resampling to the true one realigns the artifacts.

Published images are seldom cropped and generators use multiples of 64, so few sizes match the
aspect ratio. The grain selects which of the rare ones are worth a test.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hfi.detection.hypotheses.frame import Frame
from hfi.detection.hypotheses.frame_cache import cache_by_frame
from hfi.detection.hypotheses.grain import (
    CODEC_PERIOD,
    compute_luma_profiles,
    compute_taper,
    crop_with_margin,
    get_center_box,
    load_templates,
    locate_frequencies,
)
from hfi.detection.tiles import Pixels
from hfi.inputs.decoded_image import GRID_SIZE
from hfi.models.registry import Sizes

Size = tuple[int, int]  # width, height

# Limits on the resampling to the original size. Beyond them, the artifacts are too weak to detect.
MAX_UPSCALE, _MAX_DOWNSCALE = 2.1, 4.0
MAX_MILD_DOWNSCALE = 1.45  # downscaling by a larger factor leaves only a small effect
_SIDE_STEP, _MIN_SIDE, _MAX_SIDE = 64, 256, 2048
# The prior of a size, by what followed generation. Strong downscaling is common but hard to
# detect. Enlarging is rare, and preserves the grain that selects the size.
_MILD_DOWNSCALE_PRIOR, _STRONG_DOWNSCALE_PRIOR, _ENLARGEMENT_PRIOR = 4.0, 1.0, 0.1
_GRAIN_CROP_SIZE = 384
_FFT_LENGTH = 4 * _GRAIN_CROP_SIZE
_NOISE_BIN_OFFSETS = np.r_[-48:-4:4, 8:52:4]


class RankedSize(NamedTuple):
    size: Size
    prior: float  # depends only on the sizes. The priors of a frame sum to at most 1
    # The expected number of sizes of a real image whose grain matches as well, given their priors.
    false_match_count: float


def list_original_sizes(width: int, height: int, sizes: Sizes) -> list[Size]:
    """Return each (width, height) in `sizes` with this aspect ratio, to within one pixel."""
    short, long = sorted((width, height))
    return [
        (longer, shorter) if width > height else (shorter, longer)
        for shorter, longer in dict.fromkeys(sizes)
        if abs(long * shorter / longer - short) <= 1
        and 1 / _MAX_DOWNSCALE <= longer / long <= MAX_UPSCALE
        and (shorter, longer) != (short, long)
    ]


@cache_by_frame
def rank_original_sizes(frame: Frame) -> list[RankedSize]:
    """Return every size in multiples of 64 that fits `frame`, the most plausible first."""
    sizes = list_original_sizes(*frame.size, _list_nearest_multiples(*sorted(frame.size)))
    priors = [_get_prior(size[0] / frame.size[0]) for size in sizes]
    total_prior = max(sum(priors), 1)
    priors = [prior / total_prior for prior in priors]
    # A size with the whole prior is plausible whatever the grain, which is then not measured.
    p_values = [1.0] if priors == [1] else _compute_grain_p_values(frame.pixels, sizes)
    ranked_sizes = (
        RankedSize(size, prior, p_value / prior)
        for size, prior, p_value in zip(sizes, priors, p_values, strict=True)
    )
    return sorted(ranked_sizes, key=lambda ranked: ranked.false_match_count)


def _list_nearest_multiples(short: int, long: int) -> Sizes:
    """For each longer side, return the shorter side that is nearest to the aspect ratio."""
    sizes = (
        (round(longer * short / long / _SIDE_STEP) * _SIDE_STEP, longer)
        for longer in range(_MIN_SIDE, _MAX_SIDE + 1, _SIDE_STEP)
    )
    return tuple(size for size in sizes if size[0] >= _MIN_SIDE)


def _get_prior(scale: float) -> float:
    if scale < 1:
        return _ENLARGEMENT_PRIOR
    return _MILD_DOWNSCALE_PRIOR if scale < MAX_MILD_DOWNSCALE else _STRONG_DOWNSCALE_PRIOR


def _compute_grain_p_values(pixels: Pixels, sizes: list[Size]) -> list[float]:
    """Return, for each size, the probability that noise matches some decoder's template as well."""
    if not sizes:
        return []
    z_scores = score_sizes(pixels, sizes)
    return [
        -math.expm1(len(z_scores) * math.log1p(-math.erfc(max(z, -5) / math.sqrt(2)) / 2))
        for z in z_scores.max(0).tolist()
    ]


def score_sizes(pixels: Pixels, sizes: list[Size]) -> NDArray[np.float64]:
    """Return (decoders, sizes): z-scores of the center's grain, if it was resized from each size.

    Only the harmonics on the two axes are used, since they need no 2-D transform.
    """
    box = get_center_box(pixels, _GRAIN_CROP_SIZE)
    profiles = compute_luma_profiles(crop_with_margin(pixels, box))
    templates = load_templates("downscaled_lossy").conj()
    axis_templates = templates[:, :, 4, 1:], templates[:, :, 5:, 0]
    scores, variances = np.zeros((2, len(templates), len(sizes)))
    harmonic_indices = np.arange(4)[:, None]
    for axis, (profile, start) in enumerate(zip(profiles, box[:2], strict=True)):
        feature_count, length = profile.shape
        periods = profile.reshape(feature_count, -1, CODEC_PERIOD)
        periods -= periods.mean(1, keepdims=True)
        # (decoders, harmonics, bins)
        spectra = np.fft.fft(
            axis_templates[axis].swapaxes(1, 2) @ profile * compute_taper(length), _FFT_LENGTH
        )
        scales = np.array(sizes)[:, axis] / pixels.shape[1 - axis]
        frequencies = (harmonic_indices + 1) * scales / GRID_SIZE
        bins, factors = locate_frequencies(frequencies, _FFT_LENGTH, start, length)
        scores += (spectra[:, harmonic_indices, bins % _FFT_LENGTH] * factors).real.sum(1)
        noise_bins = (bins[..., None] + _NOISE_BIN_OFFSETS) % _FFT_LENGTH
        noise = spectra[:, harmonic_indices[..., None], noise_bins]
        variances += (np.abs(noise * factors[..., None]) ** 2).mean(3).sum(1) / 2
    return np.asarray(scores / np.sqrt(variances + 1e-12))
