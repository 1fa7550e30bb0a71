"""Loads TensorRT 10, 11 or TensorRT-RTX, and wraps its builder, logger and error reporting."""

import importlib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hfi.common.errors import BackendError
from hfi.common.files import write_atomically
from hfi.common.log import log
from hfi.common.precision import FP32, Precision
from hfi.models.stage import Shape


def find_tensorrt_module() -> str | None:
    return next((name for name in ("tensorrt", "tensorrt_rtx") if find_spec(name)), None)


class TensorRT:
    """The library and its logger, which must outlive every object: use `load_tensorrt`."""

    def __init__(self, module: str) -> None:
        self.api: Any = importlib.import_module(module)
        self.version = f"{module} {self.api.__version__}"
        self.messages: list[str] = []  # the log of the last build
        self._errors: list[str] = []
        api, errors, messages = self.api, self._errors, self.messages

        class Logger(api.ILogger):  # type: ignore[name-defined, misc]
            is_recording = False

            def log(self, severity: Any, message: str) -> None:
                if self.is_recording:
                    messages.append(message)
                if int(severity) <= int(api.ILogger.ERROR):
                    errors.append(message)
                elif int(severity) == int(api.ILogger.WARNING):
                    log.warning("TensorRT: %s", message)

        self.logger = Logger()

    def check_result(self, result: Any, action: str) -> Any:
        """TensorRT signals failure with None or False. The first logged error is the root cause."""
        cause = self._errors[0] if self._errors else "no error was logged"
        self._errors.clear()
        if result is None or result is False:
            raise BackendError(
                f"TensorRT could not {action}: {cause}. `--backend torch` runs without TensorRT"
            )
        return result

    def build_plan(
        self,
        graph_path: Path,
        shapes: Mapping[str, Shape],
        batch_sizes: Sequence[int],
        precision: Precision,
        timing_cache_path: Path | None = None,
        capability: str | None = None,
    ) -> bytes:
        """Build a plan for the current GPU, with one profile for each of `batch_sizes`.

        With a `capability`, TensorRT-RTX builds for that compute capability instead, and needs no
        GPU.
        """
        trt = self.api
        builder = trt.Builder(self.logger)
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self.logger)
        self.check_result(parser.parse_from_file(str(graph_path)), f"parse {graph_path.name}")
        config = builder.create_builder_config()
        for batch_size in batch_sizes:
            profile = builder.create_optimization_profile()
            for name, shape in shapes.items():
                profile.set_shape(name, (1, *shape), (batch_size, *shape), (batch_size, *shape))
            config.add_optimization_profile(profile)
        if precision == FP32:
            config.clear_flag(trt.BuilderFlag.TF32)  # between FP16 values, TF32 loses nothing
        if capability is not None:
            config.num_compute_capabilities = 1
            config.set_compute_capability(getattr(trt.ComputeCapability, capability), 0)
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # logs every fused layer
        if timing_cache_path is not None:
            timing_cache = self._attach_timing_cache(config, timing_cache_path)
        self.messages.clear()
        self.logger.is_recording = True
        plan = builder.build_serialized_network(network, config)
        self.logger.is_recording = False
        self.check_result(plan, f"build {graph_path.name}")
        if timing_cache_path is not None:
            with write_atomically(timing_cache_path) as temporary_path:
                temporary_path.write_bytes(bytes(timing_cache.serialize()))
        return bytes(plan)

    def _attach_timing_cache(self, config: Any, path: Path) -> Any:
        """The cache stored at `path`, or an empty one if TensorRT rejects it.

        `config` does not own the cache: the caller must hold it until the build has finished.
        """
        if path.exists():
            timing_cache = config.create_timing_cache(path.read_bytes())
            if timing_cache is not None and config.set_timing_cache(timing_cache, False):
                return timing_cache
            log.warning("TensorRT rejected the timing cache %s: replacing it", path)
            self._errors.clear()  # or a later failure would be reported with this cause
        timing_cache = self.check_result(config.create_timing_cache(b""), "create a timing cache")
        self.check_result(config.set_timing_cache(timing_cache, False), "attach a timing cache")
        return timing_cache


@cache
def load_tensorrt() -> TensorRT:
    if (module := find_tensorrt_module()) is None:
        raise BackendError("TensorRT is not installed: install hfi-engine's `gpu` extra")
    try:
        return TensorRT(module)
    except ImportError as error:
        raise BackendError(
            f"{module} is installed but does not load: {error}. `--backend torch` runs without it"
        ) from error
