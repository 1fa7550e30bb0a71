"""HFI: tells whether an image came from a latent diffusion model, and from which."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hfi.common.errors import ArtifactError, BackendError, HfiError, ImageError, ModelError

if TYPE_CHECKING:
    from hfi.api import Engine
    from hfi.detection.explain import Explanation
    from hfi.result import Result, Row
    from hfi.runtime.scheduler import EngineStats

__all__ = [
    "ArtifactError",
    "BackendError",
    "Engine",
    "EngineStats",
    "Explanation",
    "HfiError",
    "ImageError",
    "ModelError",
    "Result",
    "Row",
]
_LAZY_MODULES = {
    "Engine": "api",
    "EngineStats": "runtime.scheduler",
    "Explanation": "detection.explain",
    "Result": "result",
    "Row": "result",
}


def __getattr__(name: str) -> Any:
    """Import lazily: torch takes seconds to import, and `hfi --help` does not need it."""
    if name == "__version__":
        return import_module("importlib.metadata").version("hfi-engine")
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'hfi' has no attribute {name!r}")
    return getattr(import_module(f"hfi.{_LAZY_MODULES[name]}"), name)
