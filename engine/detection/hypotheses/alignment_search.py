"""Finds the geometry of an image that was cropped off its grid, and maybe turned or resized.

The grain usually identifies it. If compression left too little, the autoencoder chooses among the
grain's best matches, since it reconstructs the true alignment about 30% better than the rest.

The selection uses pixels that the test uses too. So every candidate has a fixed weight, and the
p-value is corrected as if all of them had been tested.
"""

from collections.abc import Sequence
from itertools import cycle, islice

import numpy as np

from hfi.detection.hypotheses import SEARCH_WEIGHT, create_hypothesis
from hfi.detection.hypotheses.alignment import (
    ALIGNMENTS,
    UPRIGHT_COUNT,
    Alignment,
    Position,
    ZScores,
    remove_block_pattern,
    score_alignments,
)
from hfi.detection.hypotheses.frame import Frame, Hypothesis
from hfi.detection.hypotheses.frame_cache import cache_by_frame
from hfi.detection.hypotheses.grain import (
    Harmonics,
    crop_with_margin,
    get_center_box,
    load_templates,
    measure_harmonics,
    shift_harmonics,
)
from hfi.detection.hypotheses.scale_search import ScaledGrid, ScaleMatch, find_best_scale
from hfi.detection.tiles import Pixels, Tiling
from hfi.inputs.decoded_image import GRID_SIZE
from hfi.kernels.cpu.grain import MARGIN
from hfi.runtime.pipeline import Job, Pipeline
from hfi.runtime.procedures import Procedure, Request, send_request

TILING = Tiling(GRID_SIZE)  # the only grid that is searched
_GRAIN_CROP_SIZE = 768

# The shares of SEARCH_WEIGHT of an upright crop, of a mirrored or turned one, and of a resized one.
_UPRIGHT_SHARE, _TURNED_SHARE, _RESIZED_SHARE = 0.5, 0.25, 0.25
_COUNTS = np.array([UPRIGHT_COUNT, len(ALIGNMENTS) - UPRIGHT_COUNT])
_PRIORS = np.repeat([_UPRIGHT_SHARE, _TURNED_SHARE] / _COUNTS, _COUNTS)  # of ALIGNMENTS

# The true alignment's z-score in a lossless image, and its typical one after compression.
_MIN_STRONG_Z_SCORE, _WEAK_Z_SCORE = 5.5, 2.0
# The best of all scales and phases has a z-score of about 5 in noise. A JPEG's blocks can reach
# the first threshold, so the autoencoder must confirm a scale below the second.
_MIN_SCALE_Z_SCORE, _MIN_STRONG_SCALE_Z_SCORE = 6.2, 9.0
_BATCH_SIZES = 4, 12, 16  # of candidates, which are reconstructed until one stands out
_EARLY_ACCEPT_LOG_RATIO = -0.15  # the best candidate's ln d minus the median of all
_MAX_SCALE_LOG_RATIO = -0.07  # the same, to confirm a scale. Noise gives about -0.04
_FINALIST_COUNT = 3
_SHORTLIST_COUNT = 16  # of candidates, where the grain is strong
# They differ in phase and orientation, so that the image's own pattern averages out.
_TEMPLATE_ALIGNMENTS = [Alignment(i, 3 * i % GRID_SIZE, i > 1, i) for i in range(4)]


def search_alignment(
    frame: Frame, autoencoder_index: int, job: Job
) -> Procedure[Hypothesis | None]:
    """Return the best geometry as a hypothesis, or None if too few tiles are testable."""
    left, top = frame.get_source_box((0, 0, *frame.size))[:2]
    tiles = islice(frame.select_tiles(frame.size, TILING), len(_TEMPLATE_ALIGNMENTS))
    positions = [(tile.box[0] - left, tile.box[1] - top) for tile in tiles]
    if len(positions) < 2:
        return None
    harmonics = _measure_center_harmonics(frame)
    z_scores = score_fitted_templates(harmonics)
    match = _find_best_scale(frame) if z_scores.max() < _MIN_STRONG_Z_SCORE else None
    if match and match.z_score >= _MIN_SCALE_Z_SCORE:
        grids = match.grids[:_SHORTLIST_COUNT]
        grid, log_ratio = yield from _select_by_distance(frame.pixels, job, grids, positions)
        if match.z_score >= _MIN_STRONG_SCALE_Z_SCORE or log_ratio < _MAX_SCALE_LOG_RATIO:
            cropped, size = grid.crop_frame(frame)
            weight = SEARCH_WEIGHT * _RESIZED_SHARE / match.candidate_count
            return create_hypothesis(autoencoder_index, cropped, size, TILING, weight)
    # The fitted templates do not cover every decoder, and may match another one at a wrong phase.
    template = yield from _estimate_template(frame.pixels, job, positions)
    candidates = rank_alignments(np.concatenate([z_scores, score_alignments(template, harmonics)]))
    alignment, _ = yield from _select_by_distance(frame.pixels, job, candidates, positions)
    restored = frame.apply_transform(alignment.restore_image, *alignment.describe_transforms())
    weight = SEARCH_WEIGHT * float(_PRIORS[ALIGNMENTS.index(alignment)])
    return create_hypothesis(autoencoder_index, restored, restored.size, TILING, weight)


def score_fitted_templates(harmonics: Harmonics) -> ZScores:
    lossless, lossy = load_templates("cropped_lossless"), load_templates("cropped_lossy")
    return np.concatenate([score_alignments(x, harmonics) for x in (lossless, lossy)])


def rank_alignments(z_scores: ZScores) -> list[Alignment]:
    """Return the candidates, the most probable first, without the stored alignment."""
    is_strong = z_scores.max() >= _MIN_STRONG_Z_SCORE
    expected_z_score = _MIN_STRONG_Z_SCORE if is_strong else _WEAK_Z_SCORE
    posteriors = _PRIORS * np.exp(expected_z_score * z_scores.astype(float)).sum(0)
    ranked = [index for index in np.argsort(-posteriors).tolist() if index]
    if is_strong:
        return [ALIGNMENTS[index] for index in ranked[:_SHORTLIST_COUNT]]
    # A weak grain cannot find one of 448 turned alignments, so only the first batch has them.
    count = _BATCH_SIZES[0]
    return [
        ALIGNMENTS[i] for i in ranked[:count] + [i for i in ranked[count:] if i < UPRIGHT_COUNT]
    ]


@cache_by_frame
def _measure_center_harmonics(frame: Frame) -> Harmonics:
    box = get_center_box(frame.pixels, _GRAIN_CROP_SIZE)
    harmonics, _ = measure_harmonics(crop_with_margin(frame.pixels, box))
    return remove_block_pattern(shift_harmonics(harmonics, box[0] - MARGIN, box[1] - MARGIN))


@cache_by_frame
def _find_best_scale(frame: Frame) -> ScaleMatch:
    return find_best_scale(frame.pixels)


def _estimate_template(
    pixels: Pixels, job: Job, positions: Sequence[Position]
) -> Procedure[Harmonics]:
    """Return (1, features, 9, 5): the decoder's pattern in its reconstructions of the image."""
    crops = [
        alignment.crop_patch(pixels, position, job.size)
        for alignment, position in zip(_TEMPLATE_ALIGNMENTS, cycle(positions), strict=False)
    ]
    reconstructions = yield from send_request(Request(job, crops, Pipeline.reconstruct_first_view))
    harmonics, noise = zip(*map(measure_harmonics, reconstructions), strict=True)
    variances = (np.abs(noise) ** 2).mean((0, 1))
    return np.asarray(np.mean(harmonics, 0, keepdims=True) / (variances + 1e-6))


def _select_by_distance[Candidate: Alignment | ScaledGrid](
    pixels: Pixels, job: Job, candidates: list[Candidate], positions: Sequence[Position]
) -> Procedure[tuple[Candidate, float]]:
    """Return the candidate at which the autoencoder reconstructs a tile best.

    The second value is the lowest ln d at the first tile minus the median.
    """

    def measure_log_distances(batch: list[Candidate], position: Position) -> Procedure[list[float]]:
        crops = [candidate.crop_patch(pixels, position, job.size) for candidate in batch]
        distances = yield from send_request(Request(job, crops))
        return list(np.log(distances.ravel() + 1e-4))

    losses: list[float] = []
    for batch_size in _BATCH_SIZES:
        if batch := candidates[len(losses) : len(losses) + batch_size]:
            losses += yield from measure_log_distances(batch, positions[0])
        log_ratio = float(min(losses) - np.median(losses))
        if log_ratio < _EARLY_ACCEPT_LOG_RATIO:
            return candidates[np.argmin(losses)], log_ratio
    ranks = np.argsort(losses)[:_FINALIST_COUNT]
    finalists: list[Candidate] = [candidates[rank] for rank in ranks]
    second_losses = yield from measure_log_distances(finalists, positions[1])
    return finalists[int(np.argmin(np.take(losses, ranks) + second_losses))], log_ratio
