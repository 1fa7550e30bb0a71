"""The default ensemble, with its real weights, against diffusers and lpips at small sizes."""

import cv2
import numpy as np
import onnx
import pytest
import torch
from PIL import Image, ImageOps

from hfi import Engine
from hfi.backends.base import Backend
from hfi.benchmarks.accuracy.hard_negatives import generate_hard_negatives
from hfi.benchmarks.latency.diffusers_baselines import create_lpips_metric
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP16
from hfi.export.graphs import get_or_export_graph
from hfi.export.strict_evaluator import StrictEvaluator
from hfi.models.loading import load_diffusers_model
from hfi.models.perceptual import download_vgg
from hfi.models.probes import create_extreme_images
from hfi.models.registry import REGISTRY
from hfi.runtime.pipeline import Pipeline
from tests.support.images import convert_to_unit_tensor, encode_image
from tests.support.models import compute_diffusers_distances
from tests.support.paths import EXAMPLES

pytestmark = [pytest.mark.weights, pytest.mark.slow]
PHOTO, DECODED = (
    np.array(Image.open(EXAMPLES / n)) for n in ("astronaut.png", "astronaut-decoded-by-sd2.png")
)
CROP = PHOTO[192:320, 192:320]


class StrictBackend(Backend):
    """The exported graphs with true FP16 rounding."""

    def __init__(self, artifact_directory):
        super().__init__(artifact_directory, torch.device("cpu"), FP16)
        self.graphs = []

    def _create_stage_function(self, stage, size):
        self.graphs.append(
            evaluator := StrictEvaluator(
                onnx.load(get_or_export_graph(self.store, stage, size, FP16))
            )
        )
        return lambda *inputs: tuple(map(torch.tensor, evaluator([x.numpy() for x in inputs])))


@pytest.fixture(scope="module")
def create_real_engine(real_artifacts):
    return lambda **options: Engine(device="cpu", artifacts=real_artifacts, **options)


@pytest.fixture(scope="module")
def symmetry_engine(create_real_engine):
    return create_real_engine(method="symmetry")


@pytest.fixture(scope="module")
def expected_distances():
    """For each autoencoder, LPIPS_2 of CROP and of its blur."""
    x, metric = convert_to_unit_tensor(CROP), create_lpips_metric(download_vgg())
    x = torch.cat(
        [x, convert_to_unit_tensor(cv2.GaussianBlur(CROP.astype(np.float32), (3, 3), 0.8))]
    )
    return {
        ae: compute_diffusers_distances(load_diffusers_model(REGISTRY[ae]), metric, x)[1]
        for ae in ("sd2", "sdxl")
    }


@pytest.mark.parametrize(
    ("backend", "ae"),
    [
        ("torch", "sd2"),
        ("torch", "sdxl"),
        pytest.param("onnxruntime", "sdxl", marks=pytest.mark.slow),
    ],
)
def test_fp32_distances_match_diffusers(create_real_engine, expected_distances, backend, ae):
    engine = create_real_engine(ae=ae, size=128, backend=backend, verdict=False)
    result = engine.score([PHOTO, create_extreme_images(128)[1]])
    per_ae = result[0].per_ae[ae]
    assert [per_ae["x"], per_ae["blur"]] == pytest.approx(expected_distances[ae], abs=1e-5)
    assert np.isfinite(result.score).all()


def test_sdxl_in_strict_fp16_matches_diffusers_without_overflow(
    create_real_engine, expected_distances, real_artifacts
):
    job = create_real_engine(ae="sdxl", size=128, verdict=False)._detector.jobs[0]
    backend = StrictBackend(ArtifactStore(real_artifacts))
    distances = Pipeline(backend, job)(torch.from_numpy(CROP)[None])[0, 0]
    assert distances.tolist() == pytest.approx(expected_distances["sdxl"], abs=2e-4)
    assert all(evaluator.peak_magnitude < 65504 / 8 for evaluator in backend.graphs)


def test_verdicts_are_correct_without_calibration(symmetry_engine):
    result = symmetry_engine.score([PHOTO, DECODED, DECODED[:160, :160], np.full_like(PHOTO, 255)])
    assert result.verdict == ["not_detected", "generated", "inconclusive", "inconclusive"]
    assert result.family == [None, "sd2", None, None]
    assert result.p_value[1] < 1e-5 < 0.05 < result.p_value[0]
    assert result.reason[2].startswith("too small")
    assert result.reason[3].startswith("too little detail")


def test_verdict_inverts_transforms_and_names_them(symmetry_engine):
    image, exif = Image.fromarray(DECODED), Image.Exif()
    exif[274] = 6
    downscaled = image.resize((410, 410), Image.BICUBIC)
    transformed = {
        "resizing it to 512x512": encode_image(downscaled, "JPEG", quality=85),
        "turning it upright": encode_image(image.transpose(Image.ROTATE_90), exif=exif),
        "trimming what surrounds it": ImageOps.expand(image, 11, "white"),
        "trimming what surrounds it and resizing it to 512x512": ImageOps.expand(downscaled, 30),
    }
    result = symmetry_engine.score(list(transformed.values()))
    assert result.generated.all()
    assert result.reason == [f"found after {inverse}" for inverse in transformed]


def test_verdict_has_no_false_positive_on_hard_negatives(symmetry_engine):
    images = [
        image
        for _, image in generate_hard_negatives([EXAMPLES / "astronaut.png"], count_per_kind=1)
    ]
    assert "generated" not in symmetry_engine.score(images).verdict


def test_search_inverts_crop_and_mirror(create_real_engine, symmetry_engine):
    transformed = DECODED[3:, 5:][:, ::-1]
    assert symmetry_engine.score(transformed).verdict == ["not_detected"]
    row = create_real_engine(ae="sd2", method="symmetry", search=True).score(transformed)[0]
    assert row.verdict == "generated"
    assert row.reason == "found after moving its grid to (0, 5) and mirroring it"


def test_heatmap_is_lower_in_inpainted_region(create_real_engine):
    image = PHOTO[:256, :264].copy()
    image[:128, 128:256] = DECODED[:128, 128:256]
    explanation = create_real_engine(ae="sd2", method="symmetry").explain(image)
    heat = explanation.heat["sd2"]
    assert heat.shape == (32, 33)
    assert heat[2:14, 18:30].mean() < -0.2 < -0.08 < heat[20:].mean()
    assert np.abs(explanation.reconstruction.astype(int) - explanation.crop).mean() < 12
