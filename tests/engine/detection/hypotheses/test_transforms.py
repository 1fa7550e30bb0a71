import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from hfi.detection.hypotheses import list_candidate_frames
from hfi.detection.hypotheses.alignment import ALIGNMENTS
from hfi.detection.hypotheses.border import trim_border
from hfi.detection.hypotheses.frame import Frame
from hfi.detection.hypotheses.resize import list_original_sizes
from hfi.models.registry import REGISTRY
from tests.support.images import create_image, encode_image


@settings(max_examples=30)
@given(st.sampled_from(REGISTRY["sdxl"].generated_sizes), st.floats(0.5, 3.9), st.booleans())
def test_list_original_sizes_includes_generated_size(size, scale, is_landscape):
    size = size[::-1] if is_landscape else size
    stored_size = tuple(round(side * scale) for side in size)
    assert size == stored_size or size in list_original_sizes(
        *stored_size, REGISTRY["sdxl"].generated_sizes
    )


@settings(max_examples=20)
@given(
    st.tuples(*[st.integers(1, 90)] * 4), st.sampled_from(["white", "black", "teal"]), st.booleans()
)
def test_trim_border_finds_exact_bounds(widths, color, as_jpeg):
    if as_jpeg:  # in a border narrower than one JPEG block, ringing leaves no uniform line
        widths = tuple(max(width, 8) for width in widths)
    bordered = ImageOps.expand(Image.fromarray(create_image(256)), widths, color)
    if as_jpeg:
        bordered = Image.open(io.BytesIO(encode_image(bordered, "JPEG", quality=90)))
    trimmed = trim_border(Frame.from_pixels(np.array(bordered)))
    left, top = widths[:2]
    assert trimmed.get_source_box((0, 0, *trimmed.size)) == (left, top, left + 256, top + 256)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(orientation):
    image = Image.fromarray(create_image(200)[:192])
    image.getexif()[274] = orientation
    frame = list_candidate_frames(Frame.from_pixels(np.array(image)), orientation)[-1]
    assert np.array_equal(frame.pixels, ImageOps.exif_transpose(image))


@given(st.integers(0, 7), st.integers(0, 7), st.booleans(), st.integers(0, 3))
@settings(max_examples=20)
def test_exactly_one_alignment_restores_grid_and_orientation(dx, dy, mirrored, turns):
    y, x = np.mgrid[:96, :96]
    grid = np.stack([x % 8, y % 8], -1)
    transformed = np.rot90(grid[:, ::-1] if mirrored else grid, turns)[dy:, dx:]
    (match,) = [
        alignment
        for alignment in ALIGNMENTS
        if np.array_equal(alignment.crop_patch(transformed, (88, 0), 16), grid[:16, :16])
    ]
    assert (len(ALIGNMENTS), match.mirrored) == (512, mirrored)
    assert np.array_equal(match.restore_image(transformed)[:80, :80], grid[:80, :80])
