import json

import pytest

from hfi.apps import cli
from hfi.models import registry
from tests.support.models import TINY_ARCHITECTURE


@pytest.mark.slow
def test_bench_writes_timings_and_plot_for_seeded_weights(tmp_path, monkeypatch, capsys):
    for name in registry.DEFAULT_ENSEMBLE:
        monkeypatch.setitem(
            registry.REGISTRY,
            name,
            registry.ModelSource(name, "no/hub", architecture=TINY_ARCHITECTURE),
        )
    arguments = ["--seeded", "--size", "64", "--batch", "1", "2", "--rounds", "2"]
    arguments += ["--out", str(tmp_path), "--device", "cpu"]
    assert cli.bench([*arguments, "--only", "torch", "diffusers, eager", "default job"]) == 0
    (case,) = json.loads((tmp_path / "bench.json").read_text())["cases"]
    engine_timing, _, default_job = case["timings"]
    assert default_job["failure"] is None
    assert list(case["speed_up_within"]) == ["1e-05", "0.0002"]
    assert [len(seconds) for seconds in engine_timing["seconds"].values()] == [2, 2]
    assert engine_timing["score_error"] < 1e-5
    assert list(case["stage_seconds"]) == ["views", "encoder", "decoder", "features", "distance"]
    assert "not comparable with other hardware" in capsys.readouterr().out
    assert (tmp_path / "bench.png").stat().st_size


@pytest.mark.slow
def test_bench_estimate_is_labeled_as_a_model(monkeypatch, capsys):
    pytest.importorskip("tensorrt_rtx")
    for name in registry.DEFAULT_ENSEMBLE:
        monkeypatch.setitem(
            registry.REGISTRY,
            name,
            registry.ModelSource(name, "no/hub", architecture=TINY_ARCHITECTURE),
        )
    assert cli.bench(["--estimate", "--seeded", "--size", "64"]) == 0
    stdout = capsys.readouterr().out
    assert "not a measurement" in stdout
    assert "plain export, TensorRT" in stdout
