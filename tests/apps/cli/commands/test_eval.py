import json

import pytest

from hfi.apps import cli
from hfi.benchmarks.accuracy.metrics import compute_metrics
from tests.support.images import write_images
from tests.support.passes import count_autoencoder_passes


@pytest.mark.slow
def test_eval_caches_distances_resumes_and_matches_the_engine(
    tmp_path, engine_flags, tiny_model_paths, make_engine, monkeypatch
):
    real_paths = write_images(tmp_path / "real", 4)
    generated_paths = write_images(tmp_path / "generated/a", 3, seed=4)
    write_images(tmp_path / "generated/$b^$", 2, seed=7)
    (tmp_path / "generated/a/bad.png").write_bytes(b"")
    engine = make_engine(ae=tiny_model_paths)
    expected = compute_metrics(
        engine.score(generated_paths).score, engine.score(real_paths).score, 0.25
    )

    pass_counts = count_autoencoder_passes(monkeypatch)
    output_directory, plot_names = tmp_path / "out", {"histograms", "roc", "precision-recall"}
    arguments = ["eval", "--real", tmp_path / "real", "--generated", tmp_path / "generated"]
    arguments += ["--out", output_directory, "--jpeg", "75", "--pairs", "--fpr", "0.25"]
    arguments += [*engine_flags, "--ae", tiny_model_paths[1]]
    for _ in range(2):
        assert cli.main(list(map(str, arguments))) == 1
        assert pass_counts["decoder"] == 9 * 2 * 2 * 2  # images, conditions, autoencoders, views
    report = json.loads((output_directory / "report.json").read_text())
    names = {"condition": "clean", "method": "hfi", "generator": "a", "ae": "ensemble"}
    names |= {"label": "hfi", "distance": "lpips2", "lowpass": "gaussian:k=3,sigma=0.8"}
    assert names | expected in report["detection"]
    assert (report["settings"]["distance"], len(report["means"])) == ("lpips2", 2 * 2 * 3)
    assert (len(report["detection"]), len(report["pairs"])) == (2 * 2 * 3 * 3, 2 * 2 * 2)
    assert list(report["errors"].values()) == ["the file is empty"]
    assert [sum(r["counts"].values()) for r in report["attribution"][:2]] == [2, 3]
    assert {p.stem for p in output_directory.glob("*.png")} == {*plot_names, "robustness"}
    assert cli.main([str(word) for word in arguments if word not in ("--jpeg", "75")]) == 1
    assert {p.stem for p in output_directory.glob("*.p[nd][gf]")} == plot_names


def test_eval_rejects_fpr_with_too_few_real_images(tmp_path, engine_flags, capsys):
    real_directory = str(write_images(tmp_path / "real", 5)[0].parent)
    generated_directory = str(write_images(tmp_path / "generated", 2)[0].parent)
    arguments = ["eval", "--real", real_directory, "--generated", generated_directory]
    assert cli.main([*arguments, "--fpr", "1e-4", *engine_flags]) == 2
    assert "fpr=0.0001 requires at least 10000 real images; got 5" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("engine")  # preparing the weights takes an autoencoder pass
@pytest.mark.filterwarnings("ignore:Glyph 27")
def test_eval_prints_the_tables_of_a_sweep_from_shared_passes(
    tmp_path, engine_flags, monkeypatch, capsys
):
    for index, name in enumerate(("real", "generated/[red]a", "generated/b\x1b")):
        write_images(tmp_path / name, 2, seed=2 * index)
    monkeypatch.chdir(tmp_path)
    pass_counts = count_autoencoder_passes(monkeypatch)
    options = "--real real --generated generated --distance lpips1 lpips2 --lowpass gaussian "
    assert cli.main(["eval", *f"{options} gaussian:k=5".split(), *engine_flags]) == 0
    assert pass_counts["decoder"] == 6 * 3  # images, views
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert "[red]a" in output.partition("Tables 10 and 11")[2]
    assert (output.count("Tables 1 and 2"), output.count("Table 6")) == (1, 2)
    assert len((tmp_path / "hfi-eval/scores.jsonl").read_text().splitlines()) == 6 * (4 + 2)


@pytest.mark.slow
def test_eval_traces_without_real_images(
    tmp_path, engine_flags, tiny_model_paths, monkeypatch, capsys
):
    write_images(tmp_path / "a", 2)
    write_images(tmp_path / "b", 2, side=96)
    monkeypatch.chdir(tmp_path)
    options = "--generated a b --tracer-steps 2 --method latent-tracer aeroblade hfi --trace"
    assert cli.main(["eval", *options.split(), f"a={tiny_model_paths[0]}", *engine_flags]) == 0
    output, errors = capsys.readouterr()
    assert "64 px for a images, 96 px for b images" in errors
    assert "latent-tracer, 2 steps" in output.partition("Table 9")[2]
    report = json.loads((tmp_path / "hfi-eval/report.json").read_text())
    assert [(r["method"], r["a"], r["b"]) for r in report["tracing"]] == [
        (method, "a", "b") for method in ("latent-tracer", "aeroblade", "hfi")
    ]
