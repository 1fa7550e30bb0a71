import json

import numpy as np
import pytest
from PIL import Image

from hfi.apps import cli
from hfi.detection.calibration import Calibration, NullDistribution, calibrate_p_value
from hfi.runtime.runner import Runner
from tests.support.images import encode_image, write_images
from tests.support.paths import ROOT

V1_CALIBRATION_PATH = ROOT / "tests/data/calibration-0.1.0.json"


@pytest.fixture(scope="module")
def calibration_files(tmp_path_factory, engine_flags):
    """A calibration of nine images. It excludes a duplicate and a blank image beside them."""
    root = tmp_path_factory.mktemp("calibration")
    paths = write_images(root / "photos", 9, side=200)
    (root / "photos/copy.png").write_bytes(paths[0].read_bytes())
    (root / "photos/blank.png").write_bytes(encode_image(Image.new("RGB", (200, 200))))
    file = root / "calibration.json"
    arguments = ["calibrate", str(root / "photos"), "--fpr", "0.1", "-o", str(file), *engine_flags]
    assert cli.main(arguments) == 0
    return file, paths


def test_calibration_sets_fpr_and_never_lowers_p_values(calibration_files, make_engine):
    file, paths = calibration_files
    tables = Calibration.load(file).tables
    assert [(t.binding["method"], t.photographs) for t in tables] == [("verdict", 9), ("hfi", 9)]
    engine, uncalibrated = make_engine(verdict=True, calibration=file), make_engine(verdict=True)
    assert engine.fpr == 0.1
    assert engine.fingerprint != uncalibrated.fingerprint
    assert (engine.score(paths[:2]).p_value >= uncalibrated.score(paths[:2]).p_value).all()


def test_calibrate_p_value_controls_fpr_on_low_null_p_values():
    rng, false_positives = np.random.default_rng(0), []
    for _ in range(60):
        p_values = rng.random(199 + 100) ** 6
        false_positives += [
            calibrate_p_value(p, np.sort(p_values[:199])) <= 0.05 for p in p_values[199:]
        ]
    assert np.mean(false_positives) == pytest.approx(0.05, abs=0.01)


def test_calibrate_p_value_interpolates_between_ranks():
    real_p_values = np.array([0.01, 0.02, 0.02, 0.1])
    p_values = [calibrate_p_value(p, real_p_values) for p in (0, 0.005, 0.02, 0.06, 0.55, 1)]
    assert p_values == pytest.approx([0, 0.1, 0.6, 0.7, 0.9, 1])


def test_null_distribution_controls_fpr_across_score_scales():
    rng, false_positives = np.random.default_rng(0), []
    for _ in range(60):
        scores = rng.normal([0, 5, 0], [1, 30, 0.01], (199 + 100, 3))
        null = NullDistribution([0, 1, 2], scores[:199])
        false_positives += [null.compute_p_value(row)[0] <= 0.05 for row in scores[199:]]
    assert np.mean(false_positives) == pytest.approx(0.05, abs=0.01)
    assert null.compute_p_value(np.array([-1, -20, -0.1]))[1] == 2


def test_calibrate_rejects_too_few_images_for_fpr(
    calibration_files, engine_flags, tmp_path, capsys
):
    image_directory = calibration_files[1][0].parent
    arguments = ["calibrate", str(image_directory), "-o", str(tmp_path / "c.json"), *engine_flags]
    assert cli.main(arguments) == 2
    assert "needs at least 999 photographs, and 11 were found" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_calibrate_resumes_after_interrupt(calibration_files, engine_flags, tmp_path, monkeypatch):
    arguments = ["calibrate", *map(str, calibration_files[1][:2]), "--fpr", "0.5", *engine_flags]
    arguments += ["-o", str(tmp_path / "c.json")]

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Calibration, "save", raise_interrupt)
        assert cli.main(arguments) == 130
    monkeypatch.setattr(Runner, "_launch_batch", raise_interrupt)  # every distance must be cached
    assert cli.main(arguments) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["c.json"]


def test_calibration_without_autoencoder_sets_fpr_and_keeps_p_values(
    calibration_files, make_engine, caplog
):
    engine, path = (
        make_engine(verdict=True, calibration=V1_CALIBRATION_PATH),
        calibration_files[1][0],
    )
    assert (engine.fpr, "does not cover" in caplog.text) == (0.01, True)
    assert engine.score(path).p_value == make_engine(verdict=True).score(path).p_value


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda text: text[:-9], "not a valid calibration"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "newer hfi-engine"),
        (lambda text: text.replace('"version": ', '"version": 9'), "newer hfi-engine"),
        (lambda text: text.replace('"fpr": 0.1', '"fpr": 0.001'), "got fpr=0.001, photographs=9"),
        (
            lambda text: text.replace('"scores": [', '"scores": [NaN, '),
            "9 scores; got .* 10 scores",
        ),
        (lambda text: "[]", "not a valid calibration"),
    ],
)
def test_calibration_load_names_cause_of_invalid_file(
    calibration_files, tmp_path, corrupt, expected_message
):
    (tmp_path / "c.json").write_text(corrupt(calibration_files[0].read_text()))
    with pytest.raises(ValueError, match=expected_message):
        Calibration.load(tmp_path / "c.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_calibration_load_accepts_bom_utf16_and_crlf(calibration_files, tmp_path, encoding):
    text = json.dumps(json.loads(calibration_files[0].read_text()), indent=2)
    (tmp_path / "c.json").write_text(text, encoding, newline="\r\n")
    assert Calibration.load(tmp_path / "c.json") == Calibration.load(calibration_files[0])
