import numpy as np
import pytest
from PIL import Image

from hfi.benchmarks.accuracy.conditions import Condition
from hfi.detection.hypotheses import list_candidate_frames
from hfi.detection.hypotheses.frame import Frame
from hfi.detection.hypotheses.resize import rank_original_sizes
from hfi.inputs.reader import read_image
from tests.support.images import encode_image, write_images


def test_transform_image_matches_pillow(tmp_path):
    (path,) = map(str, write_images(tmp_path, 1, side=80))
    assert Condition("jpeg", 75).transform_image(path) == encode_image(
        Image.open(path), "JPEG", quality=75
    )
    assert Condition("resize", 0.5).transform_image(path).size == (40, 40)
    expected_crop = Image.open(path).crop((20, 20, 60, 60)).resize((80, 80), Image.BICUBIC)
    assert Condition("crop", 0.5).transform_image(path) == expected_crop


@pytest.mark.parametrize(
    "condition", [Condition("border", 9), Condition("screenshot"), Condition("turned")], ids=str
)
def test_candidate_frames_invert_each_lossless_condition(tmp_path, condition):
    (path,) = write_images(tmp_path, 1, side=256)
    decoded = read_image(condition.transform_image(str(path)), 4096)
    frames = list_candidate_frames(Frame.from_pixels(decoded.pixels.numpy()), decoded.orientation)
    assert np.array_equal(frames[-1].pixels, Image.open(path))


def write_coordinate_image(directory, width, height):
    """Each pixel's red and green values are its column and row."""
    rows, columns = np.mgrid[:height, :width]
    path = directory / f"{width}x{height}.png"
    Image.fromarray(np.stack([columns, rows, rows], -1).astype(np.uint8)).save(path)
    return str(path)


@pytest.mark.parametrize("width", range(200, 256, 8))
def test_offset_crop_is_reproducible_and_off_the_grid(tmp_path, width):
    path = write_coordinate_image(tmp_path, width, 240)
    cropped = Condition("offset-crop").transform_image(path)
    left, top, _ = cropped.getpixel((0, 0))
    assert left % 8 or top % 8
    assert cropped == Image.open(path).crop((left, top, left + cropped.width, top + cropped.height))
    expected_jpeg = encode_image(cropped, "JPEG", quality=85)
    assert Condition("offset-jpeg", 85).transform_image(path) == expected_jpeg
    resized = Condition("offset-resize").transform_image(path)
    assert 0.695 <= resized.width / cropped.width <= 0.905


@pytest.mark.parametrize("width", range(512, 576, 16))
def test_aligned_crop_has_a_candidate_original_size(tmp_path, width):
    path = write_coordinate_image(tmp_path, width, 512)
    decoded = read_image(Condition("aligned-crop").transform_image(path), 4096)
    ranked_sizes = rank_original_sizes(Frame.from_pixels(decoded.pixels.numpy()))
    assert any(0.695 <= decoded.width / ranked.size[0] <= 0.905 for ranked in ranked_sizes)


@pytest.mark.parametrize("kind", ["aligned-crop", "offset-crop", "offset-resize"])
def test_random_crop_accepts_one_pixel_image(tmp_path, kind):
    transformed = Condition(kind).transform_image(write_coordinate_image(tmp_path, 1, 1))
    assert read_image(transformed, 4096).width == 1
