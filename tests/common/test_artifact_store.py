import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from hfi import ArtifactError
from hfi.common import versions
from hfi.common.artifact_store import ArtifactStore
from hfi.common.precision import FP32
from hfi.export import graphs
from hfi.models import storage
from hfi.models.seeded import create_seeded_vgg


def test_store_rejects_damaged_file_unless_repair_is_set(tmp_path):
    path = ArtifactStore(tmp_path).get_or_create_file("a/file", {}, create_text_writer("good"))
    path.write_text("gold")
    with pytest.raises(ArtifactError, match=r"a/file is damaged.*hfi-export"):
        ArtifactStore(tmp_path).get_or_create_file("a/file", {}, create_text_writer("good"))
    assert (
        ArtifactStore(tmp_path, repair=True)
        .get_or_create_file("a/file", {}, create_text_writer("good"))
        .read_text()
        == "good"
    )


def test_store_logs_and_recreates_stale_file(tmp_path, caplog):
    ArtifactStore(tmp_path).get_or_create_file("plan", {"gpu": "A100"}, create_text_writer("old"))
    assert (
        ArtifactStore(tmp_path)
        .get_or_create_file("plan", {"gpu": "H100"}, create_text_writer("new"))
        .read_text()
        == "new"
    )
    assert "plan is stale and is not used: it has gpu='A100'; expected 'H100'" in caplog.text


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ('{"format": 2, "models": {}, "files": {}}', "upgrade hfi-engine"),
        ('{"name": "a web app"}', "not hfi-engine's"),
        ("{", "damaged"),
    ],
)
def test_store_does_not_overwrite_unrecognized_manifest(tmp_path, manifest, cause):
    (tmp_path / "manifest.json").write_text(manifest)
    with pytest.raises(ArtifactError, match=cause):
        ArtifactStore(tmp_path, repair=True).get_or_create_file("file", {}, create_text_writer("x"))
    assert (tmp_path / "manifest.json").read_text() == manifest


def test_concurrent_stores_create_each_file_once(tmp_path):
    written_paths = []

    def write_file(path):
        written_paths.append(path)
        time.sleep(0.02)
        path.write_text("x")

    with ThreadPoolExecutor(8) as pool:
        paths = list(
            pool.map(
                lambda i: ArtifactStore(tmp_path).get_or_create_file(str(i % 3), {}, write_file),
                range(24),
            )
        )
    assert len(written_paths) == len(set(paths)) == 3


@pytest.mark.slow
def test_store_has_no_partial_file_after_sigkill(tmp_path):
    code = """
import itertools, sys
from hfi.common.artifact_store import ArtifactStore
print(flush=True)
for i in itertools.count():
    store = ArtifactStore(sys.argv[1])
    store.get_or_create_file(str(i), {}, lambda path: path.write_text(str(i) * 10**5))
"""
    generator = random.Random(0)
    for _ in range(20):
        with subprocess.Popen(
            [sys.executable, "-c", code, tmp_path], stdout=subprocess.PIPE
        ) as process:
            process.stdout.readline()
            time.sleep(generator.uniform(0, 0.1))
            process.kill()
        valid_paths = [
            ArtifactStore(tmp_path).find_file(path.name, {}) for path in tmp_path.iterdir()
        ]
        assert all(path.read_text() == path.name * 10**5 for path in valid_paths if path)
    assert any(valid_paths)


def test_store_reports_entry_with_missing_key_as_damaged(tmp_path):
    storage.load_distance(ArtifactStore(tmp_path), "lpips2", create_seeded_vgg)
    manifest = (tmp_path / "manifest.json").read_text()
    for key in ("stages", "weights", "source", "sha256"):
        (tmp_path / "manifest.json").write_text(manifest.replace(f'"{key}":', '"other":'))
        with pytest.raises(ArtifactError, match=r"the entry for .* is damaged"):
            storage.load_distance(ArtifactStore(tmp_path), "lpips2", create_seeded_vgg)
        assert storage.load_distance(
            ArtifactStore(tmp_path, repair=True), "lpips2", create_seeded_vgg
        )


@pytest.mark.slow
def test_store_recreates_graph_of_another_version(artifacts, monkeypatch, caplog):
    store = ArtifactStore(artifacts)
    distance = storage.load_distance(store, "lpips1").stages[1]
    path = graphs.get_or_export_graph(store, distance, 64, FP32)
    assert [value.name for value in onnx.load(path).graph.output] == ["distance"]
    monkeypatch.setattr(versions, "GRAPHS", versions.GRAPHS + 1)
    graphs.get_or_export_graph(store, distance, 64, FP32)
    assert "is stale and is not used: it has version=" in caplog.text


def test_read_only_store_creates_missing_file_in_temporary_directory(tmp_path, caplog):
    """Root may write anywhere, so a regular file blocks the directory's path instead."""
    (tmp_path / "blocked").touch()
    store = ArtifactStore(tmp_path / "blocked/artifacts")
    assert store.get_or_create_file("file", {}, create_text_writer("made")).read_text() == "made"
    assert "read-only" in caplog.text
    with pytest.raises(ArtifactError, match="cannot write"):
        ArtifactStore(store.path, repair=True).get_or_create_file(
            "file", {}, create_text_writer("made")
        )


def create_text_writer(text):
    return lambda path: path.write_text(text)
