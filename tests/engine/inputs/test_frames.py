"""Multi-frame files. `stub_evidence` replaces the networks' evidence; decoding is real."""

import io

import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hfi.detection.evidence import Evidence, apply_sidak_correction
from hfi.detection.verdict import DecisionRule
from hfi.inputs import frames
from hfi.inputs.reader import read_image
from tests.support.images import create_image, encode_image

PHOTO = create_image(200)
RED = PHOTO // 2 + np.array([127, 0, 0], np.uint8) - PHOTO // 4 * np.array([0, 1, 1], np.uint8)
pillow_heif.register_heif_opener()


def encode_frames(arrays, image_format, **options):
    first, *rest = (Image.fromarray(array) for array in arrays)
    return encode_image(first, image_format, save_all=True, append_images=rest, **options)


@pytest.fixture(scope="module")
def verdict_engine(make_engine):
    return make_engine(verdict=True)


@pytest.fixture
def stub_evidence(monkeypatch):
    """A frame like `RED` has strong evidence, and any other has none."""

    def set_evidence(rule, state, frame_count):
        for hypothesis in state.hypotheses[:1]:
            for tile in list(hypothesis.tiles)[:1]:
                is_red = (tile.pixels[..., 0] >= 110).mean() > 0.99
                distances = {"x": [0.1], "moved": [0.2], "p_value": 1e-9 if is_red else 0.1}
                state.evidence.append(Evidence(hypothesis, 0.035, [tile.box], **distances))
        yield from ()

    monkeypatch.setattr(DecisionRule, "test_hypotheses", set_evidence)


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "TIFF", "AVIF", "HEIF", "MPO"])
def test_verdict_uses_later_frame_and_score_uses_first_frame(
    verdict_engine, stub_evidence, image_format
):
    data = encode_frames([PHOTO, RED], image_format, duration=[20, 5000], quality=95)
    first_frame = read_image(data, 512).pixels.numpy()
    row, still, opened = verdict_engine.score([data, first_frame, Image.open(io.BytesIO(data))])
    assert (row.verdict, still.verdict) == ("generated", "not_detected")
    assert (row.frame_index, row.frame_count, row.skipped_frame_count) == (1, 2, 0)
    assert row.score == pytest.approx(still.score, abs=1e-7)
    assert (opened.verdict, opened.frame_index) == ("generated", 1)


def test_p_value_is_corrected_for_distinct_frames_only(verdict_engine):
    other_image = create_image(200, 1)
    p_values = verdict_engine.score([PHOTO, other_image]).p_value
    both, copies = verdict_engine.score(
        [encode_frames(arrays, "TIFF") for arrays in ([PHOTO, other_image, PHOTO], [PHOTO] * 3)]
    )
    assert both.p_value == pytest.approx(apply_sidak_correction(p_values.min(), 2), rel=1e-4)
    assert (both.frame_index, both.frame_count) == (p_values.argmin(), 3)
    assert copies.p_value == pytest.approx(p_values[0], rel=1e-4)
    assert both.skipped_frame_count == copies.skipped_frame_count == 0


def test_long_frame_is_tested_among_many_short_ones(verdict_engine, stub_evidence):
    arrays = [np.roll(PHOTO, shift, 1) for shift in range(24)]
    arrays[13], durations = RED, [20] * 13 + [3000] + [20] * 10
    (row,) = verdict_engine.score(
        encode_frames(arrays, "PNG", duration=durations, compress_level=0)
    )
    assert (row.verdict, row.frame_index, row.skipped_frame_count) == ("generated", 13, 8)
    assert row.frame_count == 24


@given(st.lists(st.integers(11, 10**5), min_size=1, max_size=80))
def test_selection_fills_the_limit_and_includes_every_long_frame(durations):
    selected = frames.select_frames(dict(enumerate(durations)), 16)
    assert len(selected) == min(len(durations), 16)
    long_frames = {i for i, duration in enumerate(durations) if duration > sum(durations) / 14}
    assert {0, len(durations) - 1, *long_frames} <= set(selected)


def test_frames_beyond_the_scan_limit_are_counted(verdict_engine, stub_evidence, monkeypatch):
    monkeypatch.setattr(frames, "MAX_SCANNED_PIXELS", 2 * 200 * 200)
    arrays = [PHOTO, PHOTO[::-1], RED, PHOTO[:, ::-1]]
    animation, pages = verdict_engine.score([encode_frames(arrays, f) for f in ("PNG", "TIFF")])
    assert (animation.verdict, animation.skipped_frame_count) == ("not_detected", 2)
    assert (pages.verdict, pages.skipped_frame_count) == ("generated", 2)


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "TIFF"])
def test_truncated_later_frame_is_inconclusive(verdict_engine, stub_evidence, image_format):
    data = encode_frames([PHOTO, RED], image_format)
    (row,) = verdict_engine.score(data[:-3000])
    assert (row.verdict, row.frame_count, row.skipped_frame_count) == ("inconclusive", 2, 1)
    assert "frame 2 cannot be tested" in row.reason


def test_tiff_pages_have_their_own_size_orientation_and_format(verdict_engine, stub_evidence):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(PHOTO, extratags=[(274, "H", 1, 6, True)])
        writer.write(PHOTO[::2, ::2], subfiletype=1)
        writer.write(PHOTO[..., 0].astype(np.float64))
        writer.write(RED[:196])
    explanation = verdict_engine.explain(file, maps=False)
    row = explanation.row
    assert row.verdict == "generated"
    assert (row.frame_index, row.frame_count, row.skipped_frame_count) == (2, 3, 1)
    assert np.array_equal(explanation.image, RED[:196])
    assert explanation.orientation == 1


def test_gain_map_and_loaded_pil_image_are_single_frames(verdict_engine, stub_evidence):
    loaded = Image.open(io.BytesIO(encode_frames([PHOTO, RED], "GIF")))
    loaded.thumbnail((196, 196))
    result = verdict_engine.score([encode_frames([PHOTO, RED[..., 0]], "MPO"), loaded])
    assert result.frame_count.tolist() == [1, 1]
    assert (loaded.size, loaded.tell()) == ((196, 196), 0)


def test_frames_are_counted_without_a_verdict(engine):
    (row,) = engine.score(encode_frames([PHOTO, RED, PHOTO], "TIFF"))
    assert (row.frame_index, row.frame_count, row.skipped_frame_count) == (0, 3, 2)
