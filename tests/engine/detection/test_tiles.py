import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from hfi.benchmarks.accuracy.hard_negatives import draw_pattern, generate_hard_negatives
from hfi.detection.hypotheses.frame import Frame, compile_tile_kernels
from hfi.detection.tiles import Tiling
from hfi.kernels.cpu import correlation, pixels
from tests.support.paths import EXAMPLES

TILING = Tiling(8)
REAL_IMAGE = Image.open(EXAMPLES / "astronaut.png").convert("RGB")


def list_testable_tiles(image):
    frame = Frame.from_pixels(np.array(image.convert("RGB")))
    return list(frame.select_tiles(frame.size, TILING))


def test_select_tiles_rejects_graphics_and_blur_but_accepts_photograph():
    untestable = [
        image
        for name, image in generate_hard_negatives([], count_per_kind=3)
        if not name.startswith(("noise", "pattern"))
    ]
    untestable += [
        REAL_IMAGE.filter(ImageFilter.GaussianBlur(2)),
        REAL_IMAGE.resize((1024, 1024), Image.NEAREST),
    ]
    assert not any(map(list_testable_tiles, untestable))
    assert len(list_testable_tiles(REAL_IMAGE)) > 8
    text = Frame.from_pixels(np.array(untestable[3].resize((400, 400), Image.NEAREST)))
    assert not list(text.select_tiles((768, 768), TILING))  # resampling must not hide flat color


@pytest.mark.parametrize("seed", range(8))
def test_select_tiles_rejects_pattern_at_any_size(seed):
    frame = Frame.from_pixels(np.array(draw_pattern(np.random.default_rng(seed))))
    for size in (frame.size, (512, 512), (1024, 1024)):
        assert len(list(frame.select_tiles(size, TILING))) <= 1  # one tile cannot reject the null


@pytest.mark.parametrize(("period", "max_tile_count"), [(48, 0), (100, 1), (128, 1), (256, 6)])
def test_select_tiles_rejects_repeats_of_tiled_texture(period, max_tile_count):
    texture = np.random.default_rng(period).integers(0, 256, (period, period, 3), np.uint8)
    tiled = Image.fromarray(np.tile(texture, (20, 20, 1))[:768, :768])
    aperiodic = Image.fromarray(np.random.default_rng(0).integers(0, 256, (768, 768, 3), np.uint8))
    assert len(list_testable_tiles(aperiodic)) == 32
    assert len(list_testable_tiles(tiled)) <= max_tile_count


def test_select_tiles_rejects_scanned_text_despite_noise():
    rng = np.random.default_rng(0)
    page = Image.new("RGB", (400, 400), (235, 235, 235))
    for y in range(0, 400, 22):
        ImageDraw.Draw(page).text((0, y), "a line of a book " * 5, "black", font_size=16)
    scan = (np.array(page) + rng.normal(0, 2, (400, 400, 1))).clip(0, 255).astype(np.uint8)
    assert (
        not Frame.from_pixels(scan).texture.classify_tiles(np.array([[0, 0, 400, 400]])).is_flat[0]
    )
    assert list_testable_tiles(Image.fromarray(scan)) == []


@pytest.mark.parametrize("size", [(768, 768), (384, 384)])
def test_tile_matches_crop_of_resampled_image(size):
    frame, resampled = (
        Frame.from_pixels(np.array(REAL_IMAGE)),
        np.array(REAL_IMAGE.resize(size, Image.LANCZOS)),
    )
    tiles = list(frame.select_tiles(size, TILING))
    assert len(tiles) >= 3
    for tile in tiles:
        left, top = (round(edge * size[0] / 512 / 8) * 8 for edge in tile.box[:2])
        difference = np.abs(resampled[top:, left:][:131, :131].astype(int) - tile.pixels)
        # Pillow stores box coordinates in FP32, which can change the rounding in both passes.
        assert (difference.max() <= 2, difference.mean() < 0.05) == (True, True)


def test_concurrent_iterators_share_the_same_tiles_in_order():
    frame = Frame.from_pixels(np.array(REAL_IMAGE))
    iterators = [frame.select_tiles((640, 640), TILING) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(list, iterators)
    expected = Frame.from_pixels(frame.pixels).select_tiles((640, 640), TILING)
    assert [tile.box for tile in first] == [tile.box for tile in expected] != []
    assert all(list(map(id, tiles)) == list(map(id, first)) for tiles in others)


def test_iterators_with_different_arguments_do_not_share_tiles():
    frame = Frame.from_pixels(np.array(REAL_IMAGE))
    iterator = frame.select_tiles(frame.size, TILING)
    box = next(iterator).box
    assert next(frame.select_tiles((768, 768), TILING)).box != box
    assert next(frame.select_tiles(frame.size, Tiling(16))).pixels.shape == (263, 263, 3)


def test_frame_is_freed_without_garbage_collection():
    frame = Frame.from_pixels(np.array(REAL_IMAGE))
    iterator, reference = frame.select_tiles(frame.size, TILING), weakref.ref(frame)
    next(iterator)
    gc.disable()
    try:
        del frame, iterator
        assert reference() is None
    finally:
        gc.enable()


def test_tile_kernels_have_one_signature_for_any_memory_layout():
    compile_tile_kernels()
    frame = Frame.from_pixels(np.array(REAL_IMAGE)).apply_transform(np.rot90)
    for size in (frame.size, (384, 384), (768, 768)):
        assert next(frame.select_tiles(size, TILING))
    kernels = pixels.resample_rows, correlation.compute_peak_correlation
    assert [len(kernel.signatures) for kernel in kernels] == [1, 1]
