import csv
import itertools
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hfi.apps import cli
from hfi.apps.cli.csv_format import CsvFormat
from hfi.apps.cli.journal import Journal
from tests.support.containers import IMAGES, MEMBERS, write_parquet, write_zip
from tests.support.images import create_image, encode_image, write_images, write_shard
from tests.support.processes import create_cli_command, wait_until

SPECIAL_NAMES = [
    "=1+1.png",
    'a,"b"\nc.png',
    "d\re.png",
    "\x1b[31m[bold].png",
    os.fsdecode(b"\xff.png"),
    "é.png",
]


@pytest.fixture
def run_score(engine_flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli.main(
        ["score", *map(str, arguments), "--no-verdict", *engine_flags]
    )


def read_records(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file) if str(path).endswith("csv") else map(json.loads, file))


def test_score_scans_directories_and_exits_with_1_on_error_rows(run_score, engine, capsys):
    paths = write_images(Path("in/deep"), 2)
    Path("in/bad.JPG").write_bytes(b"junk")
    Path("in/no-suffix").write_bytes(encode_image(create_image()))
    Path("in/notes.txt").write_text("not an image")
    Path("in/._bad.JPG").write_bytes(b"\0\5\x16\7")
    Path("in/deep/loop").symlink_to("..")
    assert run_score("in", "./in/no-suffix", "missing.png", "--format", "jsonl") == 1
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["path"], bool(row["error"])) for row in rows] == [
        ("in/bad.JPG", True),
        ("in/deep/000.png", False),
        ("in/deep/001.png", False),
        ("in/no-suffix", False),
        ("missing.png", True),
    ]
    assert [row["score"] for row in rows[1:3]] == pytest.approx(engine.score(paths).score, abs=1e-7)
    assert run_score(*paths) == 0
    assert f"{rows[1]['score']:+.5f}" in capsys.readouterr().out


def test_score_exits_with_2_on_usage_errors(run_score):
    Path("empty").mkdir()
    assert run_score("empty") == run_score("x", "--resume") == run_score("x", "--method", "?") == 2


def test_score_reads_windows_path_list_from_stdin(run_score, monkeypatch):
    write_images(Path(), 3)
    Path("list").write_bytes("\ufeff000.png\r\n\r\n\"001.png\"\r\n'002.png'".encode())
    with Path("list").open() as list_file:
        monkeypatch.setattr(sys, "stdin", list_file)
        assert run_score("-", "-o", "out.csv") == 0
    assert [row["path"] for row in read_records("out.csv")] == ["000.png", "001.png", "002.png"]


def test_score_visits_symlinked_files_once_and_counts_skipped_files(run_score, capsys):
    for directory in "abc":
        write_images(Path("in", directory), 2)
    for directory, other in itertools.permutations("abc", 2):
        Path("in", directory, f"to-{other}").symlink_to(f"../{other}")
    Path("in/a/self").symlink_to("self")
    Path("in/a/new.jxl").write_bytes(b"\xff\x0a" + bytes(60))
    assert run_score("in", "-o", "out.csv") == 0
    assert len(read_records("out.csv")) == 6
    stderr = capsys.readouterr().err
    assert "scored 6: 6 inconclusive" in stderr
    assert "skipped 2 other files: 1 .jxl, 1 no suffix" in stderr


def test_only_filters_rows_and_error_rows_have_no_verdict(run_score, capfdbinary):
    write_images(Path(), 1)
    Path("-bad.png").write_bytes(b"x")
    assert run_score(".", "--only", "error", "-o", "out.jsonl") == 1
    assert [(row["path"], row["verdict"]) for row in read_records("out.jsonl")] == [
        ("./-bad.png", None)
    ]
    assert run_score("000.png", "./-bad.png", "--only", "inconclusive", "--format", "print0") == 1
    assert capfdbinary.readouterr().out == b"000.png\0"


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resume_distinguishes_paths_from_different_working_directories(
    run_score, monkeypatch, tmp_path, name
):
    for seed, directory in enumerate(("first", "second")):
        write_images(tmp_path / directory / "in", 2, seed=2 * seed)
        monkeypatch.chdir(tmp_path / directory)
        assert run_score("in", "-o", tmp_path / name, "--resume") == 0
    assert run_score("../second/in", tmp_path / "first/in", "-o", tmp_path / name, "--resume") == 0
    records = read_records(tmp_path / name)
    assert len({row["score"] for row in records}) == len(records) == 4


def test_output_is_not_replaced_without_inputs_or_if_it_is_a_fifo(run_score, engine_flags):
    write_images(Path("in"), 1)
    Path("empty").mkdir()
    Path("out.csv").write_text("old")
    assert run_score("empty", "typo", "-o", "out.csv", "--overwrite") == 2
    assert Path("out.csv").read_text() == "old"
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as pool:
        read_future = pool.submit(Path("pipe").read_text)
        assert cli.main(["explain", "in", "-o", "pipe", *engine_flags]) == 0
    assert (read_future.result()[:9], Path("pipe").is_fifo()) == ("<!doctype", True)


def test_score_escapes_special_file_names(run_score, capsys):
    for name in SPECIAL_NAMES:
        Path(name).write_bytes(encode_image(create_image()))
    assert run_score(*SPECIAL_NAMES) == 0
    table = capsys.readouterr().out
    assert len(table.splitlines()) == 1 + len(SPECIAL_NAMES)
    assert "\x1b" not in table
    assert (
        run_score(*SPECIAL_NAMES, "-o", "out.csv")
        == run_score(*SPECIAL_NAMES, "-o", "out.jsonl")
        == 0
    )
    assert [row["path"] for row in read_records("out.jsonl")] == SPECIAL_NAMES
    assert [row["path"] for row in read_records("out.csv")] == [
        "./=1+1.png",
        *SPECIAL_NAMES[1:4],
        "\\udcff.png",
        "é.png",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_resume_restores_file_truncated_at_any_offset(run_score, name):
    for special_name in SPECIAL_NAMES:
        Path(special_name).write_bytes(encode_image(create_image()))
    assert run_score(*SPECIAL_NAMES, "gone.png", "-o", name) == 1
    expected_content = Path(name).read_bytes()
    for size in [
        0,
        3,
        len(expected_content),
        expected_content.index(b"c.png"),
        *random.Random(0).sample(range(len(expected_content)), 5),
    ]:
        Path(name).write_bytes(expected_content[:size])
        assert run_score(*SPECIAL_NAMES, "gone.png", "-o", name, "--resume") == 1
        assert Path(name).read_bytes() == expected_content


def test_score_rejects_existing_incompatible_or_locked_output(run_score, capsys):
    write_images(Path("in"), 2)
    assert run_score("in", "-o", "out.csv") == 0
    Path("notes.csv").write_text("my notes")
    Path("other.jsonl").write_text('{"path": "x"}\n')
    expected_contents = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert run_score("in", "-o", "out.csv") == 2
    assert run_score("in", "-o", "out.csv", "--resume", "--lowpass", "box") == 2
    assert "other settings" in capsys.readouterr().err
    assert run_score("in", "-o", "out.csv", "--resume", "--format", "jsonl") == 2
    assert (
        run_score("in", "-o", "notes.csv", "--resume")
        == run_score("in", "-o", "other.jsonl", "--resume")
        == 2
    )
    locked_journal = Journal(Path("out.csv"), CsvFormat())
    assert run_score("in", "-o", "out.csv", "--overwrite") == 1
    locked_journal.close()
    assert expected_contents == {path: path.read_bytes() for path in expected_contents}
    assert run_score("in/000.png", "-o", "out.csv", "--overwrite") == 0
    assert len(read_records("out.csv")) == 1


@pytest.mark.slow
def test_score_leaves_no_partial_row_on_full_disk(run_score, engine_flags):
    """RLIMIT_FSIZE causes a partial write, as a full disk does."""
    write_images(Path("in"), 30)
    assert run_score("in/000.png") == 0  # compiles and exports before the limit applies
    process = subprocess.run(
        create_cli_command("score", "in", "-o", "out.jsonl", "--no-verdict", *engine_flags),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)),
        capture_output=True,
        text=True,
    )
    assert (process.returncode, "continue with --resume" in process.stderr) == (1, True)
    assert 0 < len(read_records("out.jsonl")) < 30


@pytest.mark.slow
def test_resume_writes_each_row_once_after_sigkill_and_sigint(run_score, engine_flags):
    paths, output_path = write_images(Path("in"), 600), Path("out.csv")
    output_path.touch()
    for signal_number, expected_status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        size = output_path.stat().st_size
        with subprocess.Popen(
            create_cli_command(
                "score", "in", "-o", output_path, "--resume", "--no-verdict", *engine_flags
            ),
            # A shell's background job ignores SIGINT, and so would its children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            while output_path.stat().st_size < size + 500 and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(signal_number)
        assert process.returncode == expected_status
    assert run_score("in", "-o", output_path, "--resume") == 0
    assert [row["path"] for row in read_records(output_path)] == list(map(str, paths))


def test_container_members_score_the_same_as_files(run_score, engine, capsys):
    Path("in").mkdir()
    for name in ("a.tar", "b.tgz"):
        write_shard(Path("in", name), MEMBERS)
    write_zip(Path("in/c.zip"), MEMBERS)
    write_parquet(Path("in/d.parquet"), IMAGES)
    pq.write_table(pa.table({"caption": ["no image"]}), "in/e.parquet")
    assert run_score("in", "-o", "out.parquet") == 0
    table = pq.read_table("out.parquet")
    paths = table["path"].to_pylist()
    assert (paths[0], paths[-1]) == ("in/a.tar::a/0.png", "in/d.parquet::image/2")
    assert table["score"].to_pylist() == pytest.approx([*engine.score(IMAGES).score] * 4, abs=1e-7)
    assert "skipped 4 other files: 3 .txt, 1 .parquet" in capsys.readouterr().err

    write_shard(Path("in/f.tar"), MEMBERS)
    assert run_score("in", "-o", "out.parquet", "--resume", "--lowpass", "box") == 2
    assert run_score("in", "-o", "out.parquet", "--resume") == 0
    assert pq.read_table("out.parquet")[:12] == table
    assert pq.read_table("out.parquet").num_rows == 15
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out.parquet"]


@pytest.mark.slow
def test_resume_writes_each_container_member_once_after_sigkill(run_score, engine_flags):
    names, output_path = [f"{i}.png" for i in range(500)], Path("out.jsonl")
    write_shard(Path("a.tar"), dict.fromkeys(names, IMAGES[0]))
    with subprocess.Popen(
        create_cli_command("score", "a.tar", "-o", output_path, "--no-verdict", *engine_flags)
    ) as process:
        wait_until(lambda: output_path.exists() and output_path.stat().st_size > 1000)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert run_score("a.tar", "-o", output_path, "--resume") == 0
    paths = [json.loads(line)["path"] for line in output_path.read_text().splitlines()]
    assert paths == [f"a.tar::{name}" for name in names]
