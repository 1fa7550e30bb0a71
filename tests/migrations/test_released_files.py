"""Files that released versions wrote still open and resume. See data/README.md."""

import csv
import hashlib
import json
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hfi import Engine
from hfi.apps.cli import main

DATA_DIRECTORY = Path(__file__).parent / "data"
RELEASES = ["0.1.0", "0.2.0", "0.3.0", "0.4.0", "0.5.0"]
RESULT_FILES = [
    (version, path.name)
    for version in RELEASES
    for path in sorted((DATA_DIRECTORY / version).glob("scores.*"))
]
STORED_DIRECTORY = "/hfi-fixtures"  # does not exist, so no weights can be prepared again
OPTIONS = {
    "ae": f"{STORED_DIRECTORY}/checkpoint",
    "size": 64,
    "device": "cpu",
    "artifacts": "artifacts",
}
FLAGS = [word for name, value in OPTIONS.items() for word in (f"--{name}", str(value))]
IMAGE_PATHS = [f"images/{index:03}.png" for index in range(4)]
TOLERANCES = {"torch": 1e-7, "onnxruntime": 1e-5}


@pytest.fixture(autouse=True)
def copy_release(version, tmp_path, monkeypatch):
    """Run each test in a copy of one release's files, with downloads disabled."""
    # A row without a hash is reused only if its image is older than the result file.
    for source, target in (("images", tmp_path / "images"), (version, tmp_path)):
        shutil.copytree(
            DATA_DIRECTORY / source, target, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)


def read_rows(name):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


def hash_artifacts(pattern="*/*"):
    paths = Path("artifacts").glob(pattern)
    hashes = {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    assert hashes
    return hashes


def relocate_rows(name):
    """Set the rows' `directory` column, if they have one, to the working directory."""
    if name.endswith(".parquet"):
        rows = [row | {"directory": str(Path.cwd())} for row in read_rows(name)]
        pq.write_table(pa.Table.from_pylist(rows, pq.read_schema(name)), name)
    else:
        pattern = STORED_DIRECTORY.encode() + b"(?!/)"  # the `ae` column keeps its value
        Path(name).write_bytes(re.sub(pattern, bytes(Path.cwd()), Path(name).read_bytes()))


def resume_scores(name):
    return main(["score", "images", "-o", name, "--resume", "--no-verdict", *FLAGS])


def assert_stored_scores(backend):
    rows = read_rows("scores.jsonl")
    with Engine(**OPTIONS, backend=backend, verdict=False) as engine:
        scores = engine.score([row["path"] for row in rows]).score
    assert scores == pytest.approx([row["score"] for row in rows], abs=TOLERANCES[backend])


@pytest.mark.parametrize("version", RELEASES)
def test_torch_backend_reproduces_scores_without_changing_artifacts():
    expected_hashes = hash_artifacts()
    assert_stored_scores("torch")
    assert hash_artifacts() == expected_hashes


@pytest.mark.parametrize("version", RELEASES[1:])
def test_onnxruntime_backend_reproduces_scores_without_changing_artifacts():
    expected_hashes = hash_artifacts()
    assert_stored_scores("onnxruntime")
    assert hash_artifacts() == expected_hashes


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.1.0"])
def test_onnxruntime_backend_exports_version_1_graphs_again_under_their_names():
    graph_paths, weight_hashes = hash_artifacts("onnx/*").keys(), hash_artifacts("weights/*")
    assert_stored_scores("onnxruntime")
    assert hash_artifacts("onnx/*").keys() == graph_paths
    assert hash_artifacts("weights/*") == weight_hashes


@pytest.mark.slow
@pytest.mark.parametrize("version", RELEASES)
def test_engine_prepares_checkpoint_to_stored_weight_names_and_hashes():
    expected_hashes = hash_artifacts("weights/*")
    for path in hash_artifacts("weights/*coder-*"):
        path.unlink()
    Engine(**OPTIONS | {"ae": DATA_DIRECTORY / "checkpoint"}, verdict=False).close()
    assert hash_artifacts("weights/*") == expected_hashes


@pytest.mark.parametrize("backend", ["torch", pytest.param("onnxruntime", marks=pytest.mark.slow)])
@pytest.mark.parametrize("version", RELEASES)
def test_calibration_sets_fpr_of_engine(backend):
    with Engine(**OPTIONS, backend=backend, calibration="calibration.json") as engine:
        row = engine.score(IMAGE_PATHS[1])[0]
    assert engine.fpr == 0.25
    assert 0 < row.p_value <= 1
    expected_score = read_rows("scores.jsonl")[0]["score"]
    assert row.score == pytest.approx(expected_score, abs=TOLERANCES[backend])


@pytest.mark.slow
@pytest.mark.parametrize("version", RELEASES)
def test_calibration_ranks_p_value_among_all_stored_images():
    # A calibration raises a p-value only if its images have lower ones, so make all four about 0.
    document = json.loads(Path("calibration.json").read_text())
    table = document["tables"][0]
    (autoencoder,) = table["autoencoders"]
    lowest_score = {"symmetry": -1.0, "verdict": 0.0}[table["binding"]["method"]]
    autoencoder["scores"] = [lowest_score for _ in autoencoder["scores"]]
    Path("calibration.json").write_text(json.dumps(document))
    with Engine(**OPTIONS, fpr=0.25) as engine:
        uncalibrated_p_value = engine.score(IMAGE_PATHS[1])[0].p_value
    with Engine(**OPTIONS, calibration="calibration.json") as engine:
        p_value = engine.score(IMAGE_PATHS[1])[0].p_value
    assert uncalibrated_p_value < p_value == pytest.approx((4 + uncalibrated_p_value) / 5)


@pytest.mark.parametrize(("version", "name"), RESULT_FILES)
def test_resume_keeps_stored_rows_and_appends_missing_rows(name):
    relocate_rows(name)
    stored_rows = read_rows(name)
    assert resume_scores(name) == 0
    rows = read_rows(name)
    # Rows that were scored again would be in file name order.
    assert [row["path"] for row in rows] == [IMAGE_PATHS[index] for index in (1, 3, 0, 2)]
    new_columns = dict.fromkeys(rows[0]) if name.endswith(".parquet") else {}
    assert rows[:2] == [new_columns | row for row in stored_rows]


@pytest.mark.parametrize(("version", "name"), RESULT_FILES)
def test_resume_rejects_rows_from_another_working_directory(version, name, capsys):
    shutil.copyfile(IMAGE_PATHS[0], IMAGE_PATHS[1])
    assert resume_scores(name) == 2
    # Rows of 0.1.0 have no `directory`, so only their scores identify the images.
    expected_cause = "another file here" if version == "0.1.0" else STORED_DIRECTORY
    assert expected_cause in capsys.readouterr().err.partition("cannot resume")[2]
    assert Path(name).read_bytes() == (DATA_DIRECTORY / version / name).read_bytes()


@pytest.mark.parametrize("version", RELEASES)
def test_resume_rejects_verdicts_of_an_earlier_rule(capsys):
    relocate_rows("verdicts.csv")
    expected_content = Path("verdicts.csv").read_bytes()
    assert main(["score", "images", "-o", "verdicts.csv", "--resume", *FLAGS]) == 2
    assert "verdict rules" in capsys.readouterr().err
    assert Path("verdicts.csv").read_bytes() == expected_content
