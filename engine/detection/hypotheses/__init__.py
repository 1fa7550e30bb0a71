"""Hypotheses about the transforms applied to an image after generation. A module inverts each."""

from collections.abc import Iterator
from dataclasses import replace

from hfi.detection.hypotheses.border import trim_border
from hfi.detection.hypotheses.exif_orientation import apply_exif_orientation
from hfi.detection.hypotheses.frame import Frame, Hypothesis, Priority
from hfi.detection.hypotheses.resize import (
    MAX_MILD_DOWNSCALE,
    Size,
    list_original_sizes,
    rank_original_sizes,
)
from hfi.detection.tiles import Tiling
from hfi.models.registry import Sizes

# Values of `Hypothesis.min_effect_size`. Testing for a smaller effect takes more tiles.
LARGE_EFFECT_SIZE, MEDIUM_EFFECT_SIZE, SMALL_EFFECT_SIZE = 0.14, 0.10, 0.05
# The weight of all searched hypotheses together, and of all rare sizes together. At weight 1, the
# multiple-testing correction would cost the likelier hypotheses their weaker detections.
SEARCH_WEIGHT, RARE_SIZES_WEIGHT = 0.25, 0.5
# The mean number of rare sizes that a real image is tested at is at most this, without and with
# the search. No image is tested at more than twice as many.
_RARE_SIZE_BUDGET, _SEARCH_RARE_SIZE_BUDGET = 1, 3


def list_candidate_frames(stored_frame: Frame, orientation: int) -> list[Frame]:
    """Return the frame with and without its border, each also with `orientation` applied."""
    frames = [frame for frame in (stored_frame, trim_border(stored_frame)) if frame]
    return frames + [
        oriented for frame in frames if (oriented := apply_exif_orientation(frame, orientation))
    ]


def generate_hypotheses(
    frame: Frame, autoencoder_index: int, tiling: Tiling, sizes: Sizes, search: bool
) -> Iterator[Hypothesis]:
    """Yield a hypothesis for the frame's own size, then one for each candidate original size.

    `sizes` are the autoencoder's common sizes. If it is empty, no other size is a candidate.
    """
    yield create_hypothesis(autoencoder_index, frame, frame.size, tiling)
    common_sizes = list_original_sizes(*frame.size, sizes)
    for size in common_sizes:
        yield create_hypothesis(autoencoder_index, frame, size, tiling)
    # The grain selects the sizes to test, from pixels that the test uses too. So it never changes
    # a weight: the p-value is corrected as if every size had been tested.
    ranked_sizes = rank_original_sizes(frame) if sizes else []
    rare_sizes = [ranked for ranked in ranked_sizes if ranked.size not in common_sizes]
    budget = _SEARCH_RARE_SIZE_BUDGET if search else _RARE_SIZE_BUDGET
    untested_weight = 0.0
    for rank, (size, prior, false_match_count) in enumerate(rare_sizes):
        weight = RARE_SIZES_WEIGHT * prior
        if rank < 2 * budget and false_match_count <= budget:
            yield replace(
                create_hypothesis(autoencoder_index, frame, size, tiling, weight),
                priority=Priority.RARE_SIZE,
                min_effect_size=MEDIUM_EFFECT_SIZE,  # a smaller one cannot offset the low weight
            )
        else:
            untested_weight += weight
    if untested_weight:
        yield Hypothesis(
            autoencoder_index, (), (), 0, None, frame.size, Priority.RARE_SIZE, untested_weight
        )


def create_hypothesis(
    autoencoder_index: int, frame: Frame, size: Size, tiling: Tiling, weight: float = 1.0
) -> Hypothesis:
    """Return the hypothesis that `frame`, resampled to `size`, is on the autoencoder's grid."""
    is_resized = size != frame.size
    if is_resized:
        is_mild = 1 / 2.5 < size[0] / frame.size[0] < MAX_MILD_DOWNSCALE
        effect_size = MEDIUM_EFFECT_SIZE if is_mild else SMALL_EFFECT_SIZE
    else:
        # No generator outputs a size in which neither dimension is a multiple of its grid.
        is_off_grid = size[0] % tiling.grid and size[1] % tiling.grid
        effect_size = LARGE_EFFECT_SIZE if is_off_grid else MEDIUM_EFFECT_SIZE
    descriptions = [f"resizing it to {size[0]}x{size[1]}"] if is_resized else []
    return Hypothesis(
        autoencoder_index,
        (*frame.transform_descriptions, *descriptions),
        frame.select_tiles(size, tiling),
        effect_size,
        frame,
        size,
        Priority.COMMON_SIZE if is_resized else Priority.STORED_SIZE,
        weight,
    )
