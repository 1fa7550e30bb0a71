"""`hfi-bench --concurrency`. No test here asserts a speed."""

import json

import pytest

from hfi.apps import cli
from hfi.models import registry
from tests.support.images import write_images
from tests.support.models import TINY_ARCHITECTURE


@pytest.fixture
def run_bench(tmp_path):
    def read_timings(command_line, *arguments):
        assert cli.bench([*command_line.split(), *map(str, arguments), "--out", str(tmp_path)]) == 0
        return json.loads((tmp_path / "concurrency.json").read_text())["timings"]

    return read_timings


@pytest.mark.slow
def test_rows_count_every_file_and_error(run_bench, engine_flags, tmp_path, capsys):
    write_images(directory := tmp_path / "images", 2)
    (directory / "bad.png").write_bytes(b"bad")
    timings = run_bench("--concurrency 2 --rounds 2 --no-verdict --files", directory, *engine_flags)
    assert [timing["caller_count"] for timing in timings] == [None, 2]
    assert [len(timing["latencies"]) for timing in timings] == [2, 6]
    for timing in timings:
        assert (timing["image_count"], timing["error_count"]) == (6, 2)
        assert sum(int(size) * n for size, n in timing["batch_size_counts"].items()) == 4
        assert 0 < timing["busy_seconds"] <= timing["seconds"]
    assert "SIMULATED" not in capsys.readouterr().out


@pytest.mark.slow
def test_simulated_ensemble_is_labeled_and_keeps_registered_sizes(run_bench, monkeypatch, capsys):
    for name, size in (("sd2", 512), ("minisd", 256)):
        source = registry.ModelSource(name, "no/hub", size=size, architecture=TINY_ARCHITECTURE)
        monkeypatch.setitem(registry.REGISTRY, name, source)
    _, lone_caller = run_bench(
        "--concurrency 1 --rounds 1 --simulate 2 --seeded --ae sd2 minisd --no-verdict"
    )
    assert "2 SIMULATED H200" in capsys.readouterr().out
    image_seconds = 2 * 1e-3 + 2 * (16 + 4) * 0.47e-3  # two calls, each of two views
    assert lone_caller["busy_seconds"] == pytest.approx(8 * image_seconds / 2)


@pytest.mark.slow
def test_each_call_is_completed_or_canceled(run_bench, tiny_model_paths, artifacts):
    (timing,) = run_bench(
        "--concurrency 4 --images 40 --rounds 1 --simulate 1 --cancel 0.5",
        *("--ae", tiny_model_paths[0], "--artifacts", artifacts),
    )
    assert 0 < timing["canceled_count"] == 40 - timing["image_count"] < 40
    assert len(timing["rss_bytes"]) == 10


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--simulate 1", "--simulate requires --concurrency"),
        ("--method symmetry", "--method requires --concurrency"),
        ("--device cuda:all", "several devices require --concurrency"),
        ("--device cuda:0,cuda:1", "several devices require --concurrency"),
        ("--concurrency 1 --batch 2", "--batch cannot be used with --concurrency"),
        ("--concurrency 1 --slowdown 0", "--slowdown requires --simulate"),
        ("--concurrency 1 --simulate 1 --device cuda", "--device cannot be used with --simulate"),
        ("--concurrency 1 --size 64 128", "a single --size"),
        ("--concurrency 1 --cancel 50", "--cancel must be in [0, 1]"),
    ],
)
def test_option_that_would_be_ignored_is_rejected(command_line, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.bench(command_line.split())
    assert message in capsys.readouterr().err
