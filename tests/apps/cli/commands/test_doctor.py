import pytest

from hfi.apps import cli


@pytest.mark.slow
def test_doctor_reports_every_check_and_never_raises(
    simulate_unusable_gpu, engine_flags, monkeypatch, capsys
):
    simulate_unusable_gpu("NVIDIA A100, 535.1, 40960 MiB")
    assert cli.main(["doctor", *engine_flags]) == 0
    assert "passed: " in capsys.readouterr().out
    monkeypatch.setattr("hfi.api.Engine.self_check", lambda _: 1 / 0)
    assert cli.main(["doctor", *engine_flags]) == 1
    stdout = capsys.readouterr().out
    assert ("535.1" in stdout, "FAILED: ZeroDivisionError" in stdout) == (True, True)


@pytest.mark.slow
@pytest.mark.weights
def test_doctor_passes_self_check_with_real_weights(real_artifacts, capsys):
    assert cli.main(["doctor", "--size", "64", "--artifacts", str(real_artifacts)]) == 0
    assert "passed: sd2, sdxl at 64 px" in capsys.readouterr().out
