"""Finds the scale and the grid's phase of an image that was both cropped and resized.

Resizing moves the harmonics of the decoder's pattern to other frequencies. The search matches the
templates with the grain's spectrum at every scale and phase, without a network.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from hfi.detection.hypotheses.alignment import Position
from hfi.detection.hypotheses.frame import Frame
from hfi.detection.hypotheses.grain import (
    CODEC_PERIOD,
    HORIZONTAL_HARMONICS,
    VERTICAL_HARMONICS,
    Harmonics,
    TemplateKind,
    apply_templates,
    compute_feature_maps,
    compute_taper,
    crop_with_margin,
    get_center_box,
    load_templates,
    locate_frequencies,
    score_phases,
)
from hfi.detection.hypotheses.resize import MAX_UPSCALE, Size
from hfi.detection.resampling import resample_box
from hfi.detection.tiles import Box, Pixels
from hfi.inputs.decoded_image import GRID_SIZE

_CROP_SIZE = 512
_MIN_SCALE = 0.5
_MIN_GENERATED_SIDE = 192  # of the region: a smaller one has no room for two tiles
_PHASES_PER_PIXEL = 2
_NOISE_SCALE_COUNT = 41  # the neighboring scales whose median estimates the noise
_IS_ODD_HARMONIC = (VERTICAL_HARMONICS[:, None] | HORIZONTAL_HARMONICS) % 2 == 1
_MIN_ODD_Z_SCORE = 4.0
_MAX_TRIMMED_CELLS = 3  # to start the crop on a grid line that is near a whole stored pixel


class ScaledGrid(NamedTuple):
    scale: float  # generated pixels for each stored pixel
    phase: tuple[float, float]  # the generated pixels from the image's edge to its first grid line
    box: Box  # the searched region. The scale is too inexact beyond it

    def crop_patch(self, pixels: Pixels, position: Position, side: int) -> Pixels:
        """Resample a grid-aligned square in the region, near `position`."""
        length, cell = side / self.scale, GRID_SIZE / self.scale
        left, top = (
            self._find_grid_line(max(min(target, end - length - cell), start), phase)
            for target, start, end, phase in zip(
                position, self.box[:2], self.box[2:], self.phase, strict=True
            )
        )
        return resample_box(pixels, (left, top, left + length, top + length), side, 1 / self.scale)

    def crop_frame(self, frame: Frame) -> tuple[Frame, Size]:
        """Return the region from a grid line on, and the size to resample it to."""
        left, right, width = self._fit_interval(self.box[0], self.box[2], self.phase[0])
        top, bottom, height = self._fit_interval(self.box[1], self.box[3], self.phase[1])
        description = f"cropping it to {right - left}x{bottom - top}"
        cropped = frame.apply_transform(lambda x: x[top:bottom, left:right], description)
        return cropped, (width, height)

    def _find_grid_line(self, start: float, phase: float) -> float:
        """Return the stored coordinate of the first grid line at or after `start`."""
        return start + (phase - start * self.scale) % GRID_SIZE / self.scale

    def _fit_interval(self, start: int, end: int, phase: float) -> tuple[int, int, int]:
        """Return whole bounds and a generated length, with the least rounding of grid and scale."""

        def find_nearest_integer(values: NDArray[np.float64]) -> int:
            return int(np.abs(values - values.round()).argmin())

        offsets = GRID_SIZE / self.scale * np.arange(_MAX_TRIMMED_CELLS + 1)
        lines = self._find_grid_line(start, phase) + offsets
        start = round(lines[find_nearest_integer(lines)])
        end -= find_nearest_integer((end - start - np.arange(GRID_SIZE)) * self.scale)
        return start, end, round((end - start) * self.scale)


class ScaleMatch(NamedTuple):
    z_score: float
    # At the best scale, the best phase first. The grain often leaves it ambiguous by 2 or 4 px.
    grids: list[ScaledGrid]
    candidate_count: int  # of all scales and phases


def find_best_scale(pixels: Pixels) -> ScaleMatch:
    """Return the scale at which the grain of the center matches a template best."""
    left, top, right, bottom = box = get_center_box(pixels, _CROP_SIZE)
    length = max(right - left, bottom - top)
    # Adjacent scales differ by one generated pixel across the region.
    scales = np.arange(round(_MIN_SCALE * length), round(MAX_UPSCALE * length) + 1) / length
    harmonics = _measure_scaled_harmonics(pixels, box, scales)
    enlarged, downscaled = np.split(harmonics, [np.searchsorted(scales, 1)])
    z_scores = np.concatenate(
        [
            _score_scales(enlarged, "enlarged"),
            np.maximum(
                _score_scales(downscaled, "downscaled_lossless"),
                _score_scales(downscaled, "downscaled_lossy"),
            ),
        ]
    )
    index = int(z_scores.max((1, 2)).argmax())
    # An enlarged image's even harmonics also match twice its scale. Its odd harmonics do not.
    is_near_half = np.abs(scales[: len(enlarged)] - scales[index] / 2) <= 1 / length
    odd_scores = _score_scales(enlarged * _IS_ODD_HARMONIC, "enlarged").max((1, 2)) * is_near_half
    if odd_scores.max() >= _MIN_ODD_Z_SCORE:
        index = int((z_scores[: len(enlarged)].max((1, 2)) * is_near_half).argmax())
    best_y, best_x = map(int, np.unravel_index(z_scores[index].argmax(), z_scores.shape[1:]))
    step = _PHASES_PER_PIXEL
    phases = [
        (x * step + best_x % step, y * step + best_y % step)
        for y, x in np.ndindex(GRID_SIZE, GRID_SIZE)
    ]
    phases.sort(key=lambda phase: -z_scores[index, phase[1], phase[0]])
    grids = [ScaledGrid(float(scales[index]), (x / step, y / step), box) for x, y in phases]
    is_testable = min(right - left, bottom - top) * scales[index] >= _MIN_GENERATED_SIDE
    return ScaleMatch(float(z_scores.max()) if is_testable else 0.0, grids, z_scores.size)


def _score_scales(harmonics: Harmonics, kind: TemplateKind) -> NDArray[np.float32]:
    """Return (scales, y, x): the z-score of each phase, under the template that it matches best."""
    matches = apply_templates(load_templates(kind), harmonics)
    powers = (np.abs(matches) ** 2).sum((2, 3)) / 2
    powers = np.pad(powers, ((0, 0), (_NOISE_SCALE_COUNT // 2,) * 2), "reflect")
    variances = np.median(sliding_window_view(powers, _NOISE_SCALE_COUNT, 1), 2)
    scores = score_phases(matches, _PHASES_PER_PIXEL * GRID_SIZE)
    return np.asarray((scores / np.sqrt(variances + 1e-12)[..., None, None]).max(0))


def _measure_scaled_harmonics(pixels: Pixels, box: Box, scales: NDArray[np.float64]) -> Harmonics:
    """Return (scales, features, 9, 5), from one zero-padded transform of each feature."""
    left, top, right, bottom = box
    width, height = right - left, bottom - top
    maps = compute_feature_maps(crop_with_margin(pixels, box))
    periods = maps.reshape(len(maps), -1, CODEC_PERIOD, width // CODEC_PERIOD, CODEC_PERIOD)
    periods -= periods.mean(1, keepdims=True).mean(3, keepdims=True)
    maps *= np.outer(compute_taper(height), compute_taper(width))
    frequencies = scales[:, None, None] / GRID_SIZE
    rows, row_factors = locate_frequencies(
        frequencies * VERTICAL_HARMONICS[:, None], 2 * height, top, height
    )
    columns, column_factors = locate_frequencies(
        frequencies * HORIZONTAL_HARMONICS, 2 * width, left, width
    )
    # A real signal's transform omits the upper half of the columns, which are conjugates.
    signs = np.where(columns % (2 * width) > width, -1, 1)
    indices = signs * rows % (2 * height) * (width + 1) + signs * columns % (2 * width)
    spectra = (torch.fft.rfft2(x, (2 * height, 2 * width)) for x in torch.from_numpy(maps))
    harmonics = np.stack([spectrum.numpy().take(indices) for spectrum in spectra], 1)
    harmonics.imag *= signs[:, None]
    return np.asarray(harmonics * (row_factors * column_factors)[:, None])
