"""`--ray --resume` on a real local Ray cluster."""

import subprocess

import pyarrow.parquet as pq
import pytest

from hfi.apps import cli
from tests.support.images import write_images, write_shard
from tests.support.processes import create_cli_command

pytest.importorskip("ray")
pytestmark = pytest.mark.slow


def test_changed_failed_and_omitted_inputs(engine, engine_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths, output = write_images(tmp_path / "in", 3), tmp_path / "out"
    images = [path.read_bytes() for path in paths]
    shard = write_shard(tmp_path / "a.tar", {"0.png": images[0], "1.png": images[1]})
    content = shard.read_bytes()
    shard.write_bytes(content[: content.index(b"1.png")])
    arguments = "score", "in", "a.tar", "late.png", "--no-verdict", *engine_flags
    assert cli.main([*arguments, "-o", "first.parquet"]) == 1
    output.mkdir()
    old_table = pq.read_table("first.parquet").select(range(11))  # the columns of 0.3.0
    pq.write_table(old_table, output / "old.parquet")

    def resume_on_ray(*kinds):
        options = "--ray", "-o", output, "--resume", *(f"--only={kind}" for kind in kinds)
        process = subprocess.run(
            create_cli_command(*arguments, *options), capture_output=True, text=True
        )
        return process.returncode, process.stderr, pq.read_table(output).sort_by("path").to_pydict()

    paths[0].write_bytes(images[2])
    shard.write_bytes(content)
    (tmp_path / "late.png").write_bytes(b"junk")
    status, messages, table = resume_on_ray("generated")
    assert (status, "scored 5:" in messages, "1 could not be" in messages) == (1, True, True)
    assert (table["path"], table["sha256"]) == (["in/001.png", "in/002.png"], [None, None])

    omitted_files = sorted(output.glob("_*"))
    (tmp_path / "late.png").write_bytes(b"other junk")
    paths[1].write_bytes(images[0])
    status, messages, table = resume_on_ray("generated", "error")
    assert (status, "scored 5:" in messages, "1 could not be" in messages) == (1, True, True)
    assert table["path"] == ["in/002.png", "late.png"]
    (new_file,) = set(output.glob("_*")).difference(omitted_files)  # nothing else was scored
    assert pq.read_table(new_file)["score"].to_pylist() == pytest.approx(
        engine.score(images[0]).score, abs=1e-7
    )
