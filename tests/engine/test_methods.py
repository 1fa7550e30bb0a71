import cv2
import numpy as np
import pytest

from hfi.benchmarks.latency.diffusers_baselines import create_dists_metric, create_lpips_metric
from hfi.models.seeded import create_seeded_autoencoder, create_seeded_vgg, save_seeded_autoencoder
from tests.support.images import convert_to_unit_tensor, create_image
from tests.support.models import TINY_ARCHITECTURE, compute_diffusers_distances


@pytest.fixture(scope="module")
def compute_reference_distances():
    """(5,) LPIPS layers of a float (H, W, 3) image, by diffusers with the `engine`'s weights."""
    model = create_seeded_autoencoder(TINY_ARCHITECTURE)
    metric = create_lpips_metric(create_seeded_vgg())
    return lambda x: compute_diffusers_distances(
        model, metric, convert_to_unit_tensor(x * 255).float()
    )[:, 0]


def apply_gaussian_blur(x, kernel_size=3, sigma=0.8):
    return cv2.GaussianBlur(x, (kernel_size, kernel_size), sigma)


@pytest.mark.parametrize("backend", ["torch", pytest.param("onnxruntime", marks=pytest.mark.slow)])
def test_methods_match_diffusers_reference(make_engine, compute_reference_distances, backend):
    pixels = create_image(68)
    x = pixels[:64, :64] / 255
    distance = compute_reference_distances(x)[1]
    expected = {
        "hfi": distance - compute_reference_distances(apply_gaussian_blur(x))[1],
        "b-hfi": compute_reference_distances(apply_gaussian_blur(x))[1]
        - compute_reference_distances(apply_gaussian_blur(apply_gaussian_blur(x)))[1],
        "aeroblade": distance,
    }
    for method, score in expected.items():
        assert make_engine(method=method, backend=backend).score(pixels).score[0] == pytest.approx(
            score, abs=1e-5
        )
    per_ae = make_engine(method="symmetry", backend=backend).score(pixels)[0].per_ae.popitem()[1]
    other_distances = [
        compute_reference_distances(x[::-1, ::-1])[1],
        compute_reference_distances(pixels[4:, 4:] / 255)[1],
    ]
    assert [per_ae["x"], per_ae["rot180"], per_ae["moved"]] == pytest.approx(
        [distance, *other_distances], abs=1e-5
    )
    assert per_ae["score"] == pytest.approx(np.log(distance / min(other_distances)), abs=1e-3)


def test_lpips_layers_match_lpips_package(make_engine, compute_reference_distances):
    layers = compute_reference_distances(create_image(72) / 255)
    for name, expected in [*zip("12345", layers, strict=True), ("", layers.sum())]:
        engine = make_engine(method="aeroblade", distance=f"lpips{name}", size=72)
        assert engine.score(create_image(72)).score[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("backend", ["torch", pytest.param("onnxruntime", marks=pytest.mark.slow)])
def test_dists_matches_dists_package(make_engine, backend):
    model = create_seeded_autoencoder(TINY_ARCHITECTURE)
    x = convert_to_unit_tensor(create_image(72))
    reconstruction = model.decode(model.encode(2 * x - 1).latent_dist.mode()).sample.clamp(-1, 1)
    expected = float(create_dists_metric(create_seeded_vgg())(x, (reconstruction + 1) / 2))
    engine = make_engine(method="aeroblade", distance="dists", size=72, backend=backend)
    assert engine.score(create_image(72)).score[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("lowpass", ["box:k=5", "median", "bilateral", "dct:cutoff=9"])
@pytest.mark.slow
def test_lowpass_scores_match_across_backends(make_engine, engine, lowpass):
    torch_score, ort_score = (
        make_engine(lowpass=lowpass, backend=backend).score(create_image()).score[0]
        for backend in ("torch", "onnxruntime")
    )
    assert torch_score == pytest.approx(ort_score, abs=1e-5)
    assert torch_score != engine.score(create_image()).score[0]


@pytest.mark.parametrize("backend", ["torch", pytest.param("onnxruntime", marks=pytest.mark.slow)])
def test_engine_traces_autoencoder_with_unknown_blocks(make_engine, tmp_path, backend):
    blocks = {f"num_{half}_blocks": [1] * 4 for half in ("encoder", "decoder")}
    config = {"_class_name": "AutoencoderTiny", **blocks}
    model, x = create_seeded_autoencoder(config), 2 * convert_to_unit_tensor(create_image()) - 1
    reconstruction = model.decode(model.encode(x).latents).sample.clamp(-1, 1)
    expected = float(
        create_lpips_metric(create_seeded_vgg())(x, reconstruction, retPerLayer=True)[1][1]
    )
    engine = make_engine(
        ae=save_seeded_autoencoder(config, tmp_path), method="aeroblade", backend=backend
    )
    assert engine.score([create_image()] * 3).score == pytest.approx([expected] * 3, abs=1e-5)
