import cv2
import numpy as np
import pytest
from scipy.fft import dctn, idctn

from hfi.kernels.filters import Lowpass
from tests.support.images import convert_to_unit_tensor, create_image


def apply_dct_lowpass(x, cutoff):
    spectrum = dctn(x, axes=(0, 1))
    spectrum[cutoff + 1 :] = spectrum[:, cutoff + 1 :] = 0
    return idctn(spectrum, axes=(0, 1)).clip(0, 1)


@pytest.mark.parametrize(
    ("spec", "reference"),
    [
        ("gaussian", lambda x: cv2.GaussianBlur(x, (3, 3), 0.8)),
        ("gaussian:k=7,sigma=1.4", lambda x: cv2.GaussianBlur(x, (7, 7), 1.4)),
        ("box", lambda x: cv2.blur(x, (3, 3))),
        ("box:k=5", lambda x: cv2.blur(x, (5, 5))),
        ("median", lambda x: cv2.medianBlur(x, 3)),
        ("median:k=5", lambda x: cv2.medianBlur(x, 5)),
        ("bilateral", lambda x: cv2.bilateralFilter(x, 3, 0.3, 0.8)),
        ("bilateral:k=5,sigma=2,range=0.1", lambda x: cv2.bilateralFilter(x, 5, 0.1, 2)),
        ("dct", lambda x: apply_dct_lowpass(x, 36)),
        ("dct:cutoff=500", lambda x: x),
    ],
)
def test_lowpass_matches_opencv_or_scipy(spec, reference):
    pixels = create_image(72)
    actual = Lowpass.parse_spec(spec)(convert_to_unit_tensor(pixels))[0].permute(1, 2, 0).numpy()
    assert np.abs(actual - reference(pixels / np.float32(255))).max() < 1e-5


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("blur", "expected one of gaussian"),
        ("gaussian:k=4", "must be odd"),
        ("gaussian:k=3.5", "must be odd"),
        ("median:k=17", "from 3 to 15"),
        ("gaussian:sigma=0", "positive"),
        ("gaussian:sigma=nan", "positive"),
        ("gaussian:sigma=wide", "a number"),
        ("box:sigma=1", "takes k"),
    ],
)
def test_parse_spec_rejects_invalid_spec(spec, message):
    with pytest.raises(ValueError, match=message):
        Lowpass.parse_spec(spec)


def test_parse_spec_normalizes_equivalent_specs():
    lowpass = Lowpass.parse_spec("gaussian: sigma=0.80, k=3")
    assert lowpass == Lowpass.parse_spec("gaussian") == Lowpass.parse_spec(str(lowpass))
