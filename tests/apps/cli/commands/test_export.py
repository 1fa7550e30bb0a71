import pytest

from hfi.apps import cli


@pytest.mark.slow
def test_export_suggests_score_command_with_exported_options(engine_flags, capsys):
    assert cli.export([*engine_flags, "--backend", "torch", "--search"]) == 0
    assert capsys.readouterr().out.rstrip().endswith("--search")


def test_export_rejects_search_with_onnx(engine_flags, tmp_path, capsys):
    assert cli.export([*engine_flags, "--onnx", str(tmp_path / "score.onnx"), "--search"]) == 2
    assert "the graph computes no verdict" in capsys.readouterr().err


@pytest.mark.slow
def test_export_lists_artifacts_on_cpu(engine_flags, tiny_model_paths, capsys):
    assert cli.export([*engine_flags, "--precision", "fp32"]) == 0
    stdout, stderr = capsys.readouterr()
    assert "[1 of 1]" in stderr
    assert "TensorRT" not in stdout + stderr
    assert "decoder, ONNX fp32" in stdout
    assert f"next: hfi score IMAGES --ae {tiny_model_paths[0]} --size 64" in stdout
