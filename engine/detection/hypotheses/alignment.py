"""The 512 alignments of an image with an 8 px grid, and how well its grain matches each."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hfi.detection.hypotheses.grain import (
    PLANE_FEATURE_COUNTS,
    Harmonics,
    apply_templates,
    score_phases,
)
from hfi.detection.tiles import Pixels
from hfi.inputs.decoded_image import GRID_SIZE
from hfi.kernels.cpu.grain import FEATURE_NAMES

Position = tuple[int, int]
ZScores = NDArray[np.float32]  # (templates, ALIGNMENTS)


class Alignment(NamedTuple):
    x: int  # the grid's phase in the stored image
    y: int
    mirrored: bool
    quarter_turns: int

    def apply_orientation(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.rot90(array[:, ::-1] if self.mirrored else array, self.quarter_turns)

    def restore_image(self, array: NDArray[Any]) -> NDArray[Any]:
        """Crop `array` to whole grid cells, in the generator's orientation."""
        array = array[self.y :, self.x :]
        return self.apply_orientation(
            array[: len(array) // GRID_SIZE * GRID_SIZE, : array.shape[1] // GRID_SIZE * GRID_SIZE]
        )

    def crop_patch(self, pixels: Pixels, position: Position, side: int) -> Pixels:
        """Crop a grid-aligned square near `position`, in the generator's orientation."""

        def align_start(target: int, phase: int, length: int) -> int:
            return max(min(target, length - side - phase), 0) // GRID_SIZE * GRID_SIZE + phase

        left, top = (
            align_start(position[0], self.x, pixels.shape[1]),
            align_start(position[1], self.y, len(pixels)),
        )
        return self.apply_orientation(pixels[top : top + side, left : left + side])

    def describe_transforms(self) -> list[str]:
        descriptions = []
        if self.x or self.y:
            descriptions.append(f"moving its grid to ({self.x}, {self.y})")
        if self.mirrored:
            descriptions.append("mirroring it")
        if self.quarter_turns:
            descriptions.append("turning it")
        return descriptions


_ORIENTATIONS = [(mirrored, turns) for mirrored in (False, True) for turns in range(4)]
# The first UPRIGHT_COUNT are upright, and the very first is the stored image's own alignment.
UPRIGHT_COUNT = GRID_SIZE**2
ALIGNMENTS = [
    Alignment(x, y, *orientation)
    for orientation in _ORIENTATIONS
    for y, x in np.ndindex(GRID_SIZE, GRID_SIZE)
]


def _transpose_feature_name(name: str) -> str:
    factors = name.translate(str.maketrans("xyXY", "yxYX")).split("*")
    first, second = ("".join(sorted(f)) if f.lower() != "log" else f for f in factors)
    return f"{first}*{second}" if f"{first}*{second}" in FEATURE_NAMES else f"{second}*{first}"


# Mirroring negates the features of odd order in x, and transposing permutes the features.
_MIRROR_SIGNS = np.array(
    [(-1) ** name.lower().count("x") for n in PLANE_FEATURE_COUNTS for name in FEATURE_NAMES[:n]],
    np.float32,
)
_TRANSPOSED_INDICES = np.array(
    [
        sum(PLANE_FEATURE_COUNTS[:plane]) + FEATURE_NAMES.index(_transpose_feature_name(name))
        for plane, feature_count in enumerate(PLANE_FEATURE_COUNTS)
        for name in FEATURE_NAMES[:feature_count]
    ]
)


def remove_block_pattern(harmonics: Harmonics) -> Harmonics:
    """Remove the part that is mirror-symmetric about the stored image's 8x8 px blocks.

    All of JPEG's pattern is in that part, and it is several times as strong as a decoder's.
    """
    feature_count = harmonics.shape[-3]
    x_signs = _MIRROR_SIGNS[:feature_count, None, None]
    y_signs = x_signs[_TRANSPOSED_INDICES[:feature_count]]
    symmetric = (harmonics + y_signs * harmonics[..., ::-1, :]) / 2
    return np.asarray(harmonics - (symmetric + x_signs * symmetric[..., ::-1, :].conj()) / 2)


def score_alignments(templates: Harmonics, harmonics: Harmonics) -> ZScores:
    """Return each alignment's score in standard deviations of the scores of all alignments.

    A strong pattern of another origin then cannot score high, since it matches few harmonics.
    """
    oriented = [_orient_templates(templates, *orientation) for orientation in _ORIENTATIONS]
    matches = np.stack([apply_templates(x, harmonics) for x in oriented], 1)
    scores = score_phases(matches).reshape(len(templates), len(ALIGNMENTS))
    return np.asarray(scores / (scores.std(1, keepdims=True) + 1e-6))


def _orient_templates(templates: Harmonics, mirrored: bool, quarter_turns: int) -> Harmonics:
    """Return the templates of a stored image that needs this orientation to be upright."""
    feature_count = templates.shape[1]
    signs = _MIRROR_SIGNS[:feature_count, None, None]
    # Add the negative horizontal harmonics, which are conjugates of the positive ones.
    templates = np.concatenate([templates[..., ::-1, :0:-1].conj(), templates], -1)
    for _ in range(quarter_turns):
        templates = templates[:, _TRANSPOSED_INDICES[:feature_count]].swapaxes(2, 3)
        templates = signs * templates[..., ::-1]
    if mirrored:
        templates = signs * templates[..., ::-1]
    return templates[..., 4:]
