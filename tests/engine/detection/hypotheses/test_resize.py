"""The candidate sizes, with the shipped templates and an image from a real decoder."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hfi.detection.hypotheses import RARE_SIZES_WEIGHT, generate_hypotheses
from hfi.detection.hypotheses.frame import Frame
from hfi.detection.hypotheses.resize import rank_original_sizes, score_sizes
from hfi.detection.tiles import Tiling
from hfi.models.registry import REGISTRY
from tests.support.images import encode_image
from tests.support.paths import EXAMPLES

SIZES = REGISTRY["sd2"].generated_sizes


def list_hypotheses(pixels, sizes=SIZES, search=False):
    frame = Frame.from_pixels(np.array(pixels))
    return list(generate_hypotheses(frame, 0, Tiling(8), sizes, search))


def create_noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


@settings(max_examples=20, deadline=None)
@given(st.integers(7, 14), st.integers(7, 14), st.floats(0.5, 0.95))
def test_every_multiple_of_64_is_a_candidate(columns, rows, scale):
    size = 64 * columns, 64 * rows
    frame = Frame.from_pixels(create_noise(*(round(side * scale) for side in size)))
    ranked_sizes = rank_original_sizes(frame)
    assert size in [ranked.size for ranked in ranked_sizes]
    assert sum(ranked.prior for ranked in ranked_sizes) == pytest.approx(1)


def test_only_candidate_is_tested_whatever_the_grain():
    stored, resized = list_hypotheses(create_noise(358, 410))
    assert (stored.size, resized.size, resized.weight) == (
        (358, 410),
        (448, 512),
        RARE_SIZES_WEIGHT,
    )
    assert len(list_hypotheses(create_noise(358, 410), sizes=())) == 1


@pytest.mark.parametrize("stored_side", [380, 410])
def test_grain_ranks_generated_size_first(stored_side):
    image = Image.open(EXAMPLES / "astronaut-decoded-by-sd2.png").crop((0, 0, 448, 448))
    frame = Frame.from_pixels(np.array(image.resize((stored_side, stored_side), Image.LANCZOS)))
    best = rank_original_sizes(frame)[0]
    assert best.size == (448, 448)
    assert best.false_match_count < 1


def test_weights_do_not_depend_on_pixels():
    """Otherwise a real image's noise could both select a size and lower its p-value."""
    tested_sizes, weights, total_weights = set(), {}, []
    for seed in range(8):
        hypotheses = list_hypotheses(create_noise(300, 300, seed), search=seed % 2)
        tested = [hypothesis for hypothesis in hypotheses if hypothesis.frame]
        tested_sizes.add(tuple(hypothesis.size for hypothesis in tested))
        assert all(weights.setdefault(h.size, h.weight) == h.weight for h in tested)
        total_weights.append(sum(hypothesis.weight for hypothesis in hypotheses))
    assert len(tested_sizes) > 2
    assert total_weights == pytest.approx([total_weights[0]] * 8)


def test_jpeg_block_grid_does_not_match_templates():
    """At these sizes, harmonics coincide with those of the JPEG's own block grid."""
    sizes = [(side, side) for side in (128, 384, 512)]
    files = [encode_image(create_noise(256, 256, seed) // 8, "JPEG") for seed in range(12)]
    scores = np.array([score_sizes(np.array(Image.open(io.BytesIO(f))), sizes) for f in files])
    assert np.abs(scores).max() < 4


def test_uniform_image_has_finite_ranks():
    frame = Frame.from_pixels(np.full((200, 200, 3), 255, np.uint8))
    assert np.isfinite([ranked.false_match_count for ranked in rank_original_sizes(frame)]).all()


def test_ranking_accepts_rotated_view():
    frame = Frame.from_pixels(create_noise(300, 300))
    rotated = frame.apply_transform(np.rot90)
    copied = Frame.from_pixels(rotated.pixels.copy())
    expected = [ranked.size for ranked in rank_original_sizes(copied)]
    assert [ranked.size for ranked in rank_original_sizes(rotated)] == expected
