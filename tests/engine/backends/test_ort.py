from unittest.mock import Mock

import onnxruntime
import pytest
import torch

from hfi import BackendError
from hfi.backends import ort


def test_ort_session_preloads_cuda_libraries_and_reports_missing_one(monkeypatch, capsys):
    """ONNX Runtime is a double that selects the CPU, as the real one does without a library."""
    calls = []

    def preload_dlls():
        calls.append("preload_dlls")
        print("Failed to load libcurand.so.10: cannot open shared object file")

    def create_session(*_):
        calls.append("InferenceSession")
        return Mock(get_providers=lambda: ["CPUExecutionProvider"])

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload_dlls)
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_session)
    monkeypatch.setattr(ort, "_preload_cuda_libraries", ort._preload_cuda_libraries.__wrapped__)
    with pytest.raises(BackendError, match=r"libcurand\.so\.10.*onnxruntime-gpu\[cuda,cudnn\]"):
        ort.OrtSession(b"", torch.device("cuda", 0), Mock())
    assert calls[:2] == ["preload_dlls", "InferenceSession"]
    assert capsys.readouterr().out == ""
