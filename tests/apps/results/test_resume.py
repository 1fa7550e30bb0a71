"""`--resume` after the inputs or the result file have changed."""

import csv
import hashlib
import io
import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from hfi import Engine
from hfi.apps import cli
from hfi.apps.cli.commands import score as score_command
from hfi.apps.results.records import FIELDS
from hfi.detection.detector import Detector
from hfi.models.probes import create_probe_images
from hfi.result import COLUMNS
from tests.support.images import encode_image, write_shard

IMAGES = [encode_image(pixels) for pixels in create_probe_images(64, 4).numpy()]
OUTPUT_NAMES = ["out.csv", "out.jsonl", "out.parquet"]


@pytest.fixture
def run_score(engine, tmp_path, monkeypatch):
    """Run the command on the session's engine. Return its exit status and the images it decoded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(score_command, "Engine", lambda **_: engine)
    monkeypatch.setattr(Engine, "close", lambda _: None)
    items, score_image = [], Detector.score_image
    monkeypatch.setattr(Detector, "score_image", lambda d, x: items.append(x) or score_image(d, x))

    def run_command(*arguments):
        items.clear()
        return cli.main(["score", *map(str, arguments), "--resume"]), len(items)

    return run_command


def write_numbered_images(directory, count):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        Path(directory, f"{index}.png").write_bytes(IMAGES[index])


def read_records(name):
    if name.endswith(".parquet"):
        return pq.read_table(io.BytesIO(Path(name).read_bytes())).to_pylist()
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


def read_paths(name):
    return sorted(record["path"] for record in read_records(name))


def test_result_files_have_every_row_field():
    assert set(FIELDS) == {*COLUMNS, "path", "settings", "directory", "sha256"}


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_resume_rescores_changed_content(run_score, engine, name, capsys):
    write_numbered_images("in", 2)
    write_shard(Path("in/a.tar"), dict.fromkeys(["same.png", "new.png", "gone.png"], IMAGES[0]))
    assert run_score("in", "-o", name) == (0, 5)
    status = Path("in/0.png").stat()
    Path("in/0.png").write_bytes(IMAGES[2])
    os.utime("in/0.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    Path("in/1.png").touch()
    write_shard(Path("in/a.tar"), {"same.png": IMAGES[0], "new.png": IMAGES[3]})
    assert run_score("in", "-o", name) == (0, 2)
    assert "scored 4:" in capsys.readouterr().err
    records = sorted(read_records(name), key=lambda record: record["path"])
    expected = [IMAGES[index] for index in (2, 1, 3, 0)]
    assert [r["sha256"] for r in records] == [hashlib.sha256(x).hexdigest() for x in expected]
    scores = [float(record["score"]) for record in records]
    assert scores == pytest.approx(engine.score(expected).score, abs=1e-7)


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_resume_retries_errors_and_removes_their_rows(run_score, name):
    shard = write_shard(Path("a.tar"), {"0.png": IMAGES[0], "1.png": IMAGES[1]}).read_bytes()
    Path("a.tar").write_bytes(shard[: shard.index(b"1.png")])
    arguments = "a.tar", "late.png", "mount", "-o", name
    assert run_score(*arguments) == (1, 4)
    before = read_records(name)
    assert (run_score(*arguments), read_records(name)) == ((1, 3), before)
    Path("a.tar").write_bytes(shard)
    Path("late.png").write_bytes(IMAGES[2])
    write_numbered_images("mount", 1)
    assert run_score(*arguments) == (0, 3)
    assert read_paths(name) == ["a.tar::0.png", "a.tar::1.png", "late.png", "mount/0.png"]


def test_resume_keeps_scores_of_deleted_files(run_score):
    write_numbered_images(".", 1)
    write_shard(Path("a.tar"), {"0.png": IMAGES[0]})
    assert run_score("0.png", "a.tar", "-o", "out.csv") == (0, 2)
    before = read_records("out.csv")
    Path("0.png").unlink()
    Path("a.tar").unlink()
    assert run_score("0.png", "a.tar", "-o", "out.csv") == (1, 1)
    assert read_records("out.csv")[:2] == before


def test_resume_removes_obsolete_rows_of_a_killed_run(run_score):
    write_numbered_images("in", 2)
    run_score("in", "-o", "out.jsonl")
    before = Path("out.jsonl").read_text()
    Path("in/0.png").write_bytes(IMAGES[2])
    run_score("in", "-o", "out.jsonl")
    expected = Path("out.jsonl").read_text()
    Path("out.jsonl").write_text(before + expected.splitlines(keepends=True)[-1])
    assert run_score("in", "-o", "out.jsonl") == (0, 0)
    assert Path("out.jsonl").read_text() == expected


@pytest.mark.parametrize("is_absolute", [False, True])
def test_resume_keeps_rows_of_a_moved_and_linked_directory(
    run_score, tmp_path, monkeypatch, is_absolute
):
    write_numbered_images("old/in", 2)
    monkeypatch.chdir("old")
    assert run_score(Path("in").absolute() if is_absolute else "in", "-o", "out.csv") == (0, 2)
    (tmp_path / "old").rename(tmp_path / "new")
    (tmp_path / "old").symlink_to("new")
    assert run_score("in", "-o", "out.csv") == (0, 0)
    assert len(read_records("out.csv")) == 2


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_only_does_not_score_omitted_images_again(run_score, name, capsys):
    write_numbered_images("in", 2)
    arguments = "in", "-o", name, "--only", "error"
    assert run_score(*arguments) == (0, 2)
    capsys.readouterr()
    assert run_score(*arguments) == (0, 0)
    assert "scored 2:" in capsys.readouterr().err
    Path("in/0.png").write_bytes(b"junk")
    assert (run_score(*arguments), read_paths(name)) == ((1, 1), ["in/0.png"])
    assert (run_score("in", "-o", name), read_paths(name)) == ((1, 2), ["in/0.png", "in/1.png"])
    assert sorted(path.name for path in Path().iterdir()) == ["in", name]


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_resume_supports_non_utf8_working_directory(run_score, monkeypatch, name):
    write_numbered_images(directory := os.fsdecode(b"caf\xe9;=1"), 1)
    monkeypatch.chdir(directory)
    assert [run_score("0.png", "-o", name) for _ in range(2)] == [(0, 1), (0, 0)]


def test_csv_escapes_formulas_for_every_delimiter(run_score, monkeypatch):
    Path(directory := 'a;=1\t@b;"+c\n-d').mkdir()
    monkeypatch.chdir(directory)
    names = ["x;=1+1;.png", "y\t=1.png", 'z";=1,=2\n=3.png']
    for name in names:
        Path(name).write_bytes(IMAGES[0])
    assert [run_score(*names, "-o", "out.csv") for _ in range(2)] == [(0, 3), (0, 0)]
    assert read_paths("out.csv") == names
    for delimiter in ",;\t":
        with Path("out.csv").open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=delimiter) for cell in row]
        formulas = [c for c in cells if c.startswith(("=", "+", "@", "-")) and c[:2] != "-0"]
        assert formulas == []


@pytest.mark.parametrize(
    ("delimiter", "terminator", "encoding", "preamble"),
    [
        (";", "\r\n", "utf-8-sig", "sep=;\r\n"),
        ("\t", "\r\n", "utf-16", ""),
        (",", "\r", "utf-8", "Results, May\r\r"),
    ],
)
def test_resume_preserves_spreadsheet_dialect(run_score, delimiter, terminator, encoding, preamble):
    write_numbered_images("é", 2)
    run_score("é", "-o", "out.csv")
    columns = ["note", *reversed(FIELDS)]
    rows = [[name.title().replace("_", " ") for name in columns]]
    for record in read_records("out.csv"):
        record |= {"note": "seen; twice", "score": record["score"].replace(".", ",")}
        rows.append([record[name] for name in columns])
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=terminator).writerows(rows)
    Path("out.csv").write_bytes((preamble + text.getvalue().rstrip("\r\n")).encode(encoding))
    Path("é/0.png").write_bytes(IMAGES[2])
    assert [run_score("é", "-o", "out.csv") for _ in range(2)] == [(0, 1), (0, 0)]
    saved = Path("out.csv").read_bytes().decode(encoding)
    assert saved.startswith(preamble)
    *kept, added = csv.reader(io.StringIO(saved[len(preamble) :], ""), delimiter=delimiter)
    assert kept == [rows[0], rows[2]]
    assert (added[0], added[-1], "," in added[-2]) == ("", "é/0.png", True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",settings", "", "lacks the columns settings"),
        ("é/0", '"é/0', "line 2 is never closed"),
        ("é/1", "\udce9/1", "line 3 is not UTF-8"),
        ("é/1.png,", "é/1.png,,,,", "line 3 has"),
    ],
)
def test_resume_rejects_ambiguous_csv_without_changing_it(run_score, capsys, old, new, message):
    write_numbered_images("é", 2)
    rows = [f"é/{index}.png,0.1,a,generated,,,,,s0123456789a\n" for index in range(2)]
    text = ",".join(FIELDS[:9]) + "\n" + "".join(rows)
    content = text.replace(old, new).encode(errors="surrogateescape")
    Path("out.csv").write_bytes(content)
    assert run_score("é", "-o", "out.csv") == (2, 0)
    assert (message in capsys.readouterr().err, Path("out.csv").read_bytes()) == (True, content)


def test_csv_without_digests_resumes_by_modification_time(run_score):
    write_numbered_images("in", 2)
    run_score("in", "-o", "new.csv")
    with Path("old.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, FIELDS[:11], extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(read_records("new.csv"))
    content = Path("old.csv").read_bytes()
    for size, expected_count in ((-1, 0), (-3, 1)):  # no final newline; a truncated directory
        Path("old.csv").write_bytes(content[:size])
        assert run_score("in", "-o", "old.csv") == (0, expected_count)
        assert Path("old.csv").read_bytes() == content
    shutil.copy("in/1.png", "in/0.png")
    os.utime("in/0.png", ns=(0, Path("old.csv").stat().st_mtime_ns + 1))
    assert run_score("in", "-o", "old.csv") == (0, 1)
    assert len({record["score"] for record in read_records("old.csv")}) == 1
