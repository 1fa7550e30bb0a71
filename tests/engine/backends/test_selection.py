import pytest
import torch

from hfi import BackendError
from hfi.apps import cli
from hfi.backends.pytorch import find_missing_triton_requirement
from hfi.backends.selection import resolve_devices


def test_engine_raises_instead_of_falling_back(make_engine, engine):
    assert (engine.backend, engine.device, engine.precision) == ("torch", "cpu", "fp32")
    for options in ({"backend": "tensorrt"}, {"precision": "fp16"}, {"device": "cuda:99"}):
        with pytest.raises(BackendError):
            make_engine(**options)


def test_export_rejects_tensorrt_on_cpu(tmp_path, capsys):
    assert cli.export(["--backend", "tensorrt", "--device", "cpu", "--out", str(tmp_path)]) == 1
    assert "tensorrt needs a GPU" in capsys.readouterr().err


def test_triton_requirement_check_reports_missing_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert "gcc" in find_missing_triton_requirement()


def test_resolve_devices_accepts_distinct_gpus_only(monkeypatch):
    """The GPUs are simulated."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert [device.index for device in resolve_devices("cuda:all")] == [0, 1, 2]
    assert [device.index for device in resolve_devices("cuda:2, cuda:0")] == [2, 0]
    for names, message in [("cuda,cuda:0", "repeat"), ("cpu,cuda:0", "only GPUs"), ("", "unknown")]:
        with pytest.raises(ValueError, match=message):
            resolve_devices(names)
    with pytest.raises(BackendError, match="device count is 3"):
        resolve_devices("cuda:0,cuda:3")
