"""The report's images and chart coordinates. Charts are 400 units wide."""

import base64
import math
from collections.abc import Sequence
from io import BytesIO
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hfi.apps.descriptions import format_probability
from hfi.common.orientation import EXIF_TRANSPOSES

HEATMAP_COLOR = "#e01010"
# The heatmap's color range. The noise of real images lies above `_FAINT_HEAT`.
_FAINT_HEAT, _STRONG_HEAT = -0.12, -0.35
_NULL_BAND_HALF_WIDTH = 0.08  # two standard deviations of a real image's log ratio
_P_VALUE_DECADES = 6  # the axis ends at a p-value of 1e-6


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    return (
        image.transpose(EXIF_TRANSPOSES[orientation]) if orientation in EXIF_TRANSPOSES else image
    )


def encode_data_uri(image: Image.Image) -> str:
    image.save(buffer := BytesIO(), "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def orient_box(box: Sequence[float], size: tuple[int, int], orientation: int) -> list[int]:
    """Convert (left, top, right, bottom) to (x, y, width, height) after the EXIF transpose."""
    mask = Image.new("1", size)
    left, top, right, bottom = map(int, box)
    mask.paste(1, (left, top, max(right, left + 1), max(bottom, top + 1)))
    left, top, right, bottom = apply_orientation(mask, orientation).getbbox() or (0, 0, 0, 0)
    return [left, top, right - left, bottom - top]


def overlay_heatmap(image: Image.Image, heat: NDArray[np.float32]) -> Image.Image:
    """Draw `heat` on a light grayscale copy of `image`, so that color encodes only heat."""
    opacity = ((heat - _FAINT_HEAT) / (_STRONG_HEAT - _FAINT_HEAT)).clip(0, 1)
    mask = Image.fromarray((215 * opacity).astype(np.uint8))
    grayscale = image.convert("L").point(lambda value: 110 + value // 2).convert("RGB")
    grayscale.paste(HEATMAP_COLOR, mask=mask.resize(image.size, Image.Resampling.BILINEAR))
    return grayscale


def create_ratio_chart(
    shift_log_ratios: NDArray[np.float64], rotation_log_ratios: NDArray[np.float64]
) -> dict[str, Any]:
    """Plot each log ratio as a gain: the fraction by which a tile's distance is smaller."""

    def compute_x(gain: float) -> float:
        return round(float(np.interp(gain, [-0.2, 0.6], [60, 380])), 1)

    shift_gains, rotation_gains = (
        1 - np.exp(ratios) for ratios in (shift_log_ratios, rotation_log_ratios)
    )
    summary = f"On average the tiles are rebuilt {shift_gains.mean():.0%} better than when moved"
    if len(rotation_gains):
        summary += f", and {rotation_gains.mean():.0%} better than when turned"
    return {
        "tiles": list(zip_longest(map(compute_x, shift_gains), map(compute_x, rotation_gains))),
        "band": (compute_x(-_NULL_BAND_HALF_WIDTH), compute_x(_NULL_BAND_HALF_WIDTH)),
        "ticks": [(compute_x(gain), f"{gain:.0%}") for gain in (-0.2, 0, 0.2, 0.4, 0.6)],
        "summary": summary,
    }


def create_p_value_chart(p_value: float, fpr: float) -> dict[str, Any]:
    def compute_x(p: float) -> float:
        decades = -math.log10(max(p, 1e-300))
        return round(float(np.interp(decades, [0, _P_VALUE_DECADES], [30, 360])), 1)

    ticks = [(compute_x(10**-power), f"{10**power:,}") for power in range(_P_VALUE_DECADES)]
    return {
        "p_value_x": compute_x(p_value),
        "threshold_x": compute_x(fpr),
        "ticks": [*ticks, (compute_x(10**-_P_VALUE_DECADES), "more")],
        "summary": f"The p-value is {p_value:.1g}; "
        f"{format_probability(fpr)} or rarer is called generated",
    }
