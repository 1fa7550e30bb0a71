import numpy as np

from tests.support.images import create_image


def test_heatmaps_cover_image_and_are_absent_below_tile_size(engine):
    explanation = engine.explain(create_image(300)[:137, :129])
    (heat,), (error,) = explanation.heat.values(), explanation.error.values()
    assert heat.shape == error.shape == (18, 17)
    assert (error > 0).all()
    assert explanation.reconstruction.shape == explanation.crop.shape == (64, 64, 3)
    assert explanation.box == (32, 32, 96, 96)
    assert engine.explain(np.zeros((1, 100_000), np.uint8)).heat == {}


def test_heatmap_is_zero_in_flat_regions(engine):
    image = create_image(200).copy()
    image[:, :100] = 255
    (heat,) = engine.explain(image).heat.values()
    assert (heat[:, :9] == 0).all()
    assert (heat[:, 16:] != 0).all()
