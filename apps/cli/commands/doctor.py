"""hfi doctor: prints diagnostics for a bug report. A failed check does not stop the others."""

import os
import platform
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.metadata import distributions

from hfi import diagnostics
from hfi.apps.cli.arguments import get_engine_options
from hfi.apps.escaping import escape_unprintable

_PACKAGES = (
    *("hfi-engine", "torch", "numba", "triton", "diffusers", "onnx", "onnxscript"),
    *("onnxruntime", "onnxruntime-gpu", "tensorrt", "tensorrt-rtx", "fastapi", "ray"),
)
_ENVIRONMENT_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "LD_LIBRARY_PATH",
    "OMP_NUM_THREADS",
    "HF_HUB_OFFLINE",
)


def run_command(arguments: Namespace) -> int:
    versions = {(d.name or "").lower().replace("_", "-"): d.version for d in distributions()}
    _print_field("python", f"{platform.python_version()} on {platform.platform()}")
    for package in _PACKAGES:
        _print_field(package, versions.get(package, "not installed"))
    if {"onnxruntime", "onnxruntime-gpu"} <= versions.keys():
        _print_field("warning", "both ONNX Runtimes are installed: remove both, then install one")
    for name in _ENVIRONMENT_VARIABLES:
        if name in os.environ:
            _print_field(name, repr(os.environ[name]))
    backend_options = get_engine_options(arguments, "backend", "device", "precision", "artifacts")
    checks: dict[str, Callable[[], object]] = {
        "processor": diagnostics.describe_processor,
        "nvidia-smi": diagnostics.describe_gpus,
        "cuda": diagnostics.describe_cuda,
        "triton needs": diagnostics.describe_triton_requirements,
        "artifacts": partial(diagnostics.describe_artifacts, arguments.artifacts),
        "backend": partial(diagnostics.describe_backend, **backend_options),
        "self-check": partial(_run_self_check, arguments),
    }
    has_failures = False
    for name, run_check in checks.items():
        try:
            _print_field(name, run_check())
        except Exception as error:
            _print_field(name, f"FAILED: {type(error).__name__}: {error}")
            has_failures = True
    return int(has_failures)


def _print_field(name: str, value: object) -> None:
    for line in str(value).splitlines():
        print(f"{name:<16} {escape_unprintable(line)}", flush=True)
        name = ""


def _run_self_check(arguments: Namespace) -> str:
    from hfi import Engine

    with Engine(**get_engine_options(arguments)) as engine:
        errors = engine.self_check()
    return "\n".join(f"passed: {job}, max error {error:.1e}" for job, error in errors.items())
