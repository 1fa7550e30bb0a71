"""A GPU that torch cannot use. `nvidia-smi` is a script here."""

import pytest

from hfi import BackendError
from hfi.apps import cli
from hfi.backends.selection import select_backend


@pytest.mark.parametrize(
    ("smi_output", "cuda_version", "cause"),
    [
        ("NVIDIA A100, 535.104.05, 40960 MiB", "13.0", "driver R535.*needs R580"),
        ("NVIDIA A100, 580.1, 40960 MiB", None, "CPU build of torch"),
        ("Failed to initialize NVML: Driver/library version mismatch", "13.0", "version mismatch"),
    ],
)
def test_select_backend_raises_for_unusable_gpu_with_gpu_extra(
    simulate_unusable_gpu, smi_output, cuda_version, cause, tmp_path
):
    simulate_unusable_gpu(smi_output, cuda_version)
    with pytest.raises(BackendError, match=f'{cause}.*device="cpu"'):
        select_backend("auto", "auto", "auto")
    assert cli.export(["--out", str(tmp_path / "out")]) == 1
    assert select_backend("auto", "cpu", "auto").backend == "torch"


def test_select_backend_warns_without_gpu_extra_unless_gpu_is_hidden(
    simulate_unusable_gpu, caplog, monkeypatch
):
    simulate_unusable_gpu("NVIDIA A100, 535.1, 40960 MiB", extra=False)
    assert select_backend("auto", "auto", "auto").device.type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    select_backend("auto", "auto", "auto")
    assert [record.getMessage()[:18] for record in caplog.records] == ["running on the CPU"]
