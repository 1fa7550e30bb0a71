import numpy as np
import PIL
import pytest
from PIL import Image

from hfi.detection.resampling import resample_box

SIDE = 35


@pytest.mark.skipif(
    int(PIL.__version__.split(".")[0]) < 13, reason="it orders its passes otherwise"
)
@pytest.mark.parametrize("scale", [0.48, 0.75, 0.97, 1, 1.03, 1.5, 4])
def test_resample_box_equals_pillow_exactly(scale):
    rng = np.random.default_rng(0)
    extent, margin = SIDE * scale, 3 * max(scale, 1) + 1
    for _ in range(20):
        # The box is within the margin of each edge, so Pillow gets the same source pixels.
        left, top = rng.uniform(0, margin, 2) * rng.integers(0, 2, 2)
        width, height = (np.ceil([left + extent, top + extent]) + rng.integers(0, 4, 2)).astype(int)
        pixels, box = (
            rng.integers(0, 256, (height, width, 3), np.uint8),
            (left, top, left + extent, top + extent),
        )
        if scale == 1:  # a tile at the stored size starts at a whole pixel
            box = int(left), int(top), int(left) + SIDE, int(top) + SIDE
        expected = Image.fromarray(pixels).resize((SIDE, SIDE), Image.LANCZOS, box)
        actual = resample_box(pixels, box, SIDE, scale)
        assert np.array_equal(actual, expected)
        assert actual.flags.c_contiguous
        assert not np.shares_memory(actual, pixels)
