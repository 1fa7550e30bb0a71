"""Rejects tiles with repeating content, such as dots, weaves and tiled textures.

The test assumes that the regions of all tiles are independent samples. A pattern repeats one
sample, so a log ratio that is low by chance would yield a false positive with a tiny p-value.
"""

from hfi.detection.tiles import Box, GrayImage, Tiling, compute_overlap
from hfi.kernels.cpu.correlation import Spectrum, compute_detail_spectrum, compute_peak_correlation

# Limits on the peak over all shifts. The first is higher: a straight edge correlates with itself.
_MAX_AUTOCORRELATION, _MAX_CROSS_CORRELATION = 0.4, 0.3
_MIN_AUTOCORRELATION_SHIFT = 5  # at half resolution. Below it, a feature still overlaps itself
_CLIP_QUANTILE = 0.6  # without clipping, one high-contrast line would mask faint dots
_MAX_OVERLAP_FRACTION = 0.2  # tiles that overlap more correlate through their shared pixels


class RepeatFilter:
    """Accepts a tile unless it correlates with itself or an accepted tile of its hypothesis."""

    def __init__(self, tiling: Tiling) -> None:
        self._size = tiling.size // 2  # half resolution suppresses JPEG ringing
        self._accepted_tiles: list[tuple[Box, Spectrum]] = []

    def accept_tile(self, box: Box, gray: GrayImage) -> bool:
        size = self._size
        spectrum = compute_detail_spectrum(gray, size, _CLIP_QUANTILE)
        peak = compute_peak_correlation(spectrum, spectrum, size, _MIN_AUTOCORRELATION_SHIFT)
        if peak > _MAX_AUTOCORRELATION or any(
            compute_overlap(box, other_box) <= _MAX_OVERLAP_FRACTION
            and compute_peak_correlation(spectrum, other_spectrum, size, 0) > _MAX_CROSS_CORRELATION
            for other_box, other_spectrum in self._accepted_tiles
        ):
            return False
        self._accepted_tiles.append((box, spectrum))
        return True
