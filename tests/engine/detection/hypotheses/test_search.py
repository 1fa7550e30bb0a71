"""The search, with the shipped templates and an image from a real decoder.

A test double replaces the autoencoder, so these tests prove nothing about real distances.
`test_real_weights.py` runs the search with trained weights.
"""

import io

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from hfi.detection.hypotheses import SEARCH_WEIGHT, alignment_search
from hfi.detection.hypotheses.alignment import ALIGNMENTS, remove_block_pattern, score_alignments
from hfi.detection.hypotheses.frame import Frame
from hfi.detection.hypotheses.grain import measure_harmonics
from hfi.detection.hypotheses.scale_search import ScaledGrid, find_best_scale
from hfi.runtime.pipeline import Job, Pipeline
from tests.support.images import encode_image
from tests.support.paths import EXAMPLES

DECODED = np.array(Image.open(EXAMPLES / "astronaut-decoded-by-sd2.png"))
PHOTO = np.array(Image.open(EXAMPLES / "astronaut.png"))


def run_search(pixels, generated=DECODED, reconstruct=lambda crop: crop):
    """Return the hypothesis and the pass count. Only crops on the grid of `generated` score low."""
    # (rows, columns, 16, 16): a sample of each tile's green pixels.
    windows = sliding_window_view(generated[..., 1], (128, 128))[::8, ::8, ::8, ::8].astype(int)

    def compute_distance(crop):
        return 0.02 + 0.01 * min(np.abs(windows - crop[::8, ::8, 1]).mean((2, 3)).min() / 8, 1)

    frame = Frame.from_pixels(np.ascontiguousarray(pixels))
    procedure = alignment_search.search_alignment(frame, 0, Job(128, (), (), None))
    responses, pass_count = None, 0
    while True:
        try:
            (request,) = procedure.send(responses)
        except StopIteration as stop:
            return stop.value, pass_count
        pass_count += len(request.crops)
        if request.function is Pipeline.reconstruct_first_view:
            responses = [np.array([reconstruct(crop) for crop in request.crops])]
        else:
            responses = [np.array([[[compute_distance(crop)]] for crop in request.crops])]


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_own_harmonics_identify_each_orientation(mirrored, quarter_turns):
    """It checks how orientations and shifts act on the features, against recomputing them."""
    noise = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    pattern = np.tile(noise, (9, 9, 1))
    template = measure_harmonics(pattern)[0][None]
    stored = np.rot90(pattern[:, ::-1] if mirrored else pattern, quarter_turns)[3:, 6:]
    scores = score_alignments(template, measure_harmonics(stored)[0])
    assert np.array_equal(ALIGNMENTS[scores.argmax()].restore_image(stored), pattern[:64, :64])


def test_remove_block_pattern_cancels_jpeg_artifacts():
    compressed = np.array(Image.open(io.BytesIO(encode_image(PHOTO, "JPEG", quality=50))))
    harmonics = measure_harmonics(compressed)[0][:, 4, 1:]
    remainder = remove_block_pattern(measure_harmonics(compressed)[0])[:, 4, 1:]
    assert np.linalg.norm(remainder) < 0.25 * np.linalg.norm(harmonics)


@pytest.mark.parametrize(
    ("pixels", "expected", "weight"),
    [
        (DECODED[3:, 5:], ("moving its grid to (3, 5)",), 1 / 2 / 64),
        (DECODED[3:, 5:][:, ::-1], ("moving its grid to (0, 5)", "mirroring it"), 1 / 4 / 448),
    ],
)
def test_search_finds_crop(pixels, expected, weight):
    hypothesis, pass_count = run_search(pixels)
    assert hypothesis.transform_descriptions == expected
    assert hypothesis.weight == pytest.approx(SEARCH_WEIGHT * weight)
    assert pass_count <= 4 + 16


@pytest.mark.slow
def test_search_estimates_template_of_unknown_decoder():
    pattern = np.tile(np.random.default_rng(0).integers(-3, 4, (8, 8, 3)), (40, 40, 1))

    def add_pattern(pixels):
        return (pixels + pattern[: len(pixels), : len(pixels)]).clip(0, 255).astype(np.uint8)

    generated = add_pattern(PHOTO[:320, :320])
    hypothesis, _ = run_search(np.rot90(generated[2:, 7:]), generated, add_pattern)
    assert np.array_equal(hypothesis.frame.pixels, generated[8:, 8:])


@pytest.mark.slow
def test_search_of_noise_has_bounded_cost():
    noise = np.random.default_rng(0).integers(100, 150, (300, 300, 3), np.uint8)
    hypothesis, pass_count = run_search(noise)
    assert pass_count == 4 + 32 + 3
    assert hypothesis.weight <= SEARCH_WEIGHT / 2 / 64


@pytest.mark.parametrize("scale", [0.83, pytest.param(1.3, marks=pytest.mark.slow)])
def test_search_finds_scale_and_phase(scale):
    size = round(497 * scale), round(465 * scale)
    resized = Image.fromarray(DECODED[5:470, 3:500]).resize(size, Image.BICUBIC)
    hypothesis, pass_count = run_search(np.array(resized))
    assert pass_count <= 16 + 3
    assert hypothesis.weight < SEARCH_WEIGHT / 1e5
    for tile in hypothesis.tiles:
        corner = np.multiply(tile.box[:2], np.divide((497, 465), size)) + np.array([3, 5])
        assert np.abs((corner + 4) % 8 - 4).max() < 1.2  # a tile's box is rounded to stored pixels


def test_crop_frame_starts_on_grid_line_and_keeps_scale():
    rng, frame = np.random.default_rng(0), Frame.from_pixels(np.zeros((420, 420, 3), np.uint8))
    for scale, phase in zip(rng.uniform(0.5, 2.1, 50), rng.uniform(0, 8, 50), strict=True):
        grid = ScaledGrid(scale, (phase, 0), (10, 10, 410, 410))
        cropped, (width, _) = grid.crop_frame(frame)
        left, _, right, _ = cropped.get_source_box((0, 0, *cropped.size))
        assert abs((left * scale - phase + 4) % 8 - 4) <= scale / 2
        assert abs((right - left) * scale - width) <= 0.5
        assert right - left > 320


@pytest.mark.slow
def test_search_ignores_scale_at_which_two_tiles_do_not_fit():
    images = np.random.default_rng(0).integers(0, 256, (8, 200, 200, 3), np.uint8)
    matches = [find_best_scale(pixels) for pixels in images]  # each searches 192x192 px
    is_too_small = [match.grids[0].scale < 1 for match in matches]
    assert any(is_too_small)
    assert [match.z_score == 0 for match in matches] == is_too_small


@pytest.mark.slow
def test_unconfirmed_scale_does_not_end_search(monkeypatch):
    monkeypatch.setattr(alignment_search, "_MIN_SCALE_Z_SCORE", 0)
    monkeypatch.setattr(alignment_search, "_MIN_STRONG_SCALE_Z_SCORE", np.inf)
    monkeypatch.setattr(alignment_search, "_MIN_STRONG_Z_SCORE", np.inf)
    hypothesis, _ = run_search(DECODED[5:470, 3:500])
    assert hypothesis.transform_descriptions == ("moving its grid to (5, 3)",)
