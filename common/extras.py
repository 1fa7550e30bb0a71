"""Maps each optional package to the hfi-engine extra that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError

from hfi.common.errors import HfiError

_CPU_OR_GPU = "`cpu` or `gpu`"
_EXTRAS = {
    **dict.fromkeys(("diffusers", "huggingface_hub", "lpips", "DISTS-pytorch"), _CPU_OR_GPU),
    **dict.fromkeys(("DISTS_pytorch", "torchvision", "onnx", "onnx_ir", "onnxscript"), _CPU_OR_GPU),
    **dict.fromkeys(("jinja2", "matplotlib", "psutil", "pyarrow", "scipy", "sklearn"), _CPU_OR_GPU),
    **dict.fromkeys(("fastapi", "prometheus_client", "pydantic", "starlette"), "`serve`"),
    **dict.fromkeys(("python_multipart", "uvicorn"), "`serve`"),
    "pillow_heif": "`heic`",
    "ray": "`ray`",
    "openvino": "`peers`",
    "tensorrt_rtx": "`estimate`",
}


@contextmanager
def report_missing_extras() -> Iterator[None]:
    """Convert the failed import of an optional package to an error that names its extra."""
    try:
        yield
    except (ModuleNotFoundError, PackageNotFoundError) as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        extra = _EXTRAS[package]
        raise HfiError(f"{package} is not installed: install hfi-engine's {extra} extra") from error
