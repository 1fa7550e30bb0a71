import numpy as np
import pytest

from hfi.kernels.winograd import FP16_TILE_SIZES, compute_fp16_transforms


@pytest.mark.parametrize("is_upsampling", [False, True])
@pytest.mark.parametrize("tile_size", FP16_TILE_SIZES)
def test_fp16_transforms_compute_a_correlation(tile_size, is_upsampling):
    transforms, rng = compute_fp16_transforms(tile_size, is_upsampling), np.random.default_rng(0)
    signal, taps = rng.normal(size=tile_size + 2), rng.normal(size=3 - is_upsampling)
    actual = transforms.output @ ((transforms.weight @ taps) * (transforms.input @ signal))
    assert actual == pytest.approx(np.correlate(signal, taps), abs=1e-9)
