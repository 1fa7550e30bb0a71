"""`Engine`: the entry point of the public API."""

import gc
from collections.abc import Callable, Generator, Iterable, Sequence, Sized
from contextlib import aclosing, closing
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from PIL import Image

from hfi.backends.base import Backend
from hfi.backends.selection import select_backends
from hfi.common.artifact_store import ArtifactStore
from hfi.common.errors import ImageError, require_one_of
from hfi.config import DEFAULT_FPR, Config, PathLike
from hfi.detection.calibration import Calibration
from hfi.detection.detector import Detector
from hfi.detection.fingerprint import compute_fingerprint
from hfi.detection.hypotheses.frame import compile_tile_kernels
from hfi.detection.preprocessed import PreprocessedImage
from hfi.detection.submissions import iterate_submissions
from hfi.inputs.items import get_batch_items
from hfi.inputs.memory_budget import pause_decoding
from hfi.models.probes import create_probe_images
from hfi.models.registry import ModelReference
from hfi.result import Result, Row
from hfi.runtime.cache import DistanceCache
from hfi.runtime.call import Call
from hfi.runtime.executor import Executor
from hfi.runtime.scheduler import EngineStats, Scheduler, create_closed_error

if TYPE_CHECKING:
    from hfi.detection.explain import Explanation

OnError = Literal["raise", "report"]
Device = str | torch.device
_TILE_CROPS_PER_IMAGE = 6  # typical of one step of the verdict


class Engine:
    """Scores images. Create one instance and reuse it; concurrent calls share its batches.

    Args:
        ae: Autoencoders by name, set (`paper`, `all`, `modern`), Hub ID or path. The score is
            their minimum.
        method: `hfi`, `b-hfi`, `aeroblade` or `symmetry`.
        size: The crop size in pixels. None is each autoencoder's default, or 128 for `symmetry`.
        distance: `lpips1` to `lpips5`, `lpips`, `dists` or `discriminant`.
        lowpass: `gaussian`, `box`, `median`, `bilateral` or `dct`, as in `gaussian:k=5,sigma=1.1`.
        backend: `auto`, `tensorrt`, `onnxruntime` or `torch`. On a GPU, `auto` follows the times
            that `hfi-export` measured. Benchmarks can pass one `Backend` for each device instead.
        device: `auto`, `cpu`, `cuda`, `cuda:N`, `cuda:all`, or a list of GPUs.
        precision: `auto`, `fp32` or `fp16`.
        verdict: False skips the verdict and its cost; every image is then `inconclusive`.
        fpr: The verdict's false positive rate. None is the calibration's, or 0.001.
        search: Also test less common sizes, and cropped, mirrored or rotated copies.
        calibration: A file from `hfi calibrate`, for images of an unusual kind.
        artifacts: A directory from `hfi-export`. Missing artifacts are created on demand.
        cache: A SQLite file that stores every distance, so that none is computed twice.
        max_pixels: An image file or PIL image with more pixels is rejected before it is decoded.

    Attributes:
        ae, method, backend, device, precision, fpr: The values in use, with each `auto` resolved.
        devices: The name of each device. `device` joins them with commas.
        fingerprint: A short hash of everything that determines a row: weights, options, versions.
        batch_size: The number of images that fill a network call on one device.

    Raises:
        ValueError: An option is invalid.
        ModelError: Weights cannot be downloaded, or are not those of an image autoencoder.
        ArtifactError: An artifact is damaged or cannot be created.
        BackendError: The backend cannot start, or fails the self-check.
    """

    def __init__(
        self,
        ae: ModelReference | Iterable[ModelReference] = Config.ae,
        *,
        method: str = Config.method,
        size: int | None = Config.size,
        distance: str = Config.distance,
        lowpass: str = Config.lowpass,
        backend: str | list[Backend] = Config.backend,
        device: Device | Sequence[Device] = Config.device,
        precision: str = Config.precision,
        verdict: bool = Config.verdict,
        fpr: float | None = Config.fpr,
        search: bool = Config.search,
        calibration: PathLike | None = Config.calibration,
        artifacts: PathLike | None = Config.artifacts,
        cache: PathLike | None = Config.cache,
        max_pixels: int = Config.max_pixels,
    ) -> None:
        device = ",".join(map(str, device)) if isinstance(device, list | tuple) else str(device)
        backend_name = backend[0].name if isinstance(backend, list) else str(backend)
        config = Config(
            ae, method, size, distance, lowpass, backend_name, device, precision,
            verdict, fpr, search, calibration, artifacts, cache, max_pixels,
        )  # fmt: skip
        store = ArtifactStore(artifacts)
        if not isinstance(backend, list):
            selections = select_backends(backend_name, device, precision, store)
            backend = [selection.create_backend(store) for selection in selections]
        detector = Detector(config, store)
        distance_cache = None if cache is None else DistanceCache(cache, backend[0])
        executors = [Executor(device_backend, pause_decoding) for device_backend in backend]
        # Loading runs each GPU's self-check. The first device builds the artifacts for the others.
        runners = [[executor.get_runner(job) for job in detector.jobs] for executor in executors]
        method_job_count = len(detector.scorer.jobs)
        self._method_runners = [runner for row in runners for runner in row[:method_job_count]]
        self.batch_size = max(
            runner.max_batch_size // (1 if index < method_job_count else _TILE_CROPS_PER_IMAGE)
            for index, runner in enumerate(runners[0])
        )
        self._components: tuple[Detector, Scheduler] | None = (
            detector,
            Scheduler(executors, self.batch_size, distance_cache),
        )

        self.devices = tuple(str(device_backend.device) for device_backend in backend)
        self.backend, self.device = backend[0].name, ",".join(self.devices)
        self.precision, self.method = backend[0].precision.name, method
        self.ae, self.fpr = tuple(detector.labels), detector.fpr if verdict else None
        self.fingerprint = compute_fingerprint(detector, self.precision)

    def score(
        self, batch: Any, *, on_error: OnError = "raise", timeout: float | None = None
    ) -> Result:
        """Score one image or a sequence of images.

        Args:
            batch: Paths, encoded bytes, open binary files, PIL images, arrays or tensors, in any
                combination. A long sequence is split into batches.
            on_error: `raise`, or `report` to give an invalid item a NaN score and an entry in
                `result.error`, and to score the other items.
            timeout: The limit for the whole call in seconds, including its time in the queue.

        Returns:
            One row for each image, in input order.

        Raises:
            ImageError: An item cannot be scored, and `on_error` is `raise`. It has the `index`.
            TimeoutError: `timeout` has passed. The work that has not started is dropped.
            ValueError: `on_error` or `timeout` is invalid.
            HfiError: The engine is closed or was forked, or its backend fails.
        """
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds; got {timeout!r}")
        keys, call = self._detector.per_ae_keys, self._create_call(get_batch_items(batch), on_error)
        rows = list(_check_rows(call.iterate_results(timeout), on_error))
        return Result.from_rows(rows, self.ae, keys)

    async def score_async(self, batch: Any, *, on_error: OnError = "raise") -> Result:
        """Like `score`, but decoding and inference do not block the event loop.

        Canceling it, as `asyncio.timeout` does, drops the work that has not started.
        """
        keys, call = self._detector.per_ae_keys, self._create_call(get_batch_items(batch), on_error)
        rows: list[Row] = []
        async with aclosing(call.iterate_results_async()) as results:
            async for row in results:
                rows.append(_check_row(row, len(rows), on_error))
        return Result.from_rows(rows, self.ae, keys)

    def stream(self, images: Any, *, on_error: OnError = "raise") -> Generator[Row]:
        """Score images lazily, in constant memory.

        Args:
            images: As `batch` in `score`. An iterator is read on another thread, so that waiting
                for its next item delays no row.
            on_error: As in `score`.

        Returns:
            A generator that yields each row as soon as it is ready, in input order. Closing it
            drops the work that has not started.

        Raises:
            ImageError: During iteration, if an item cannot be scored and `on_error` is `raise`.
            ValueError: `on_error` is invalid.
            HfiError: During iteration, if the engine is closed or its backend fails.
        """
        call = self._create_call(items := get_batch_items(images), on_error)
        rows = call.iterate_results() if isinstance(items, Sized) else call.iterate_live_results()
        return _check_rows(rows, on_error)

    def preprocess(self, image: Any) -> PreprocessedImage:
        """Decode one image and select its tiles, on the calling thread.

        Args:
            image: One image, in any form that `score` accepts.

        Returns:
            An item that this engine's `score` or `stream` accepts once. An invalid image does not
            raise: the item's `error` holds the cause.

        Raises:
            HfiError: The engine is closed.
        """
        return self._detector.preprocess_image(image, self._detector.rule)

    def explain(self, image: Any, *, maps: bool = True) -> "Explanation":
        """Score one image and return the evidence for its verdict.

        Args:
            image: A path, encoded bytes, an open binary file, a PIL image, an array or a tensor.
            maps: Also compute the reconstruction and the heatmaps, for up to 25 megapixels.

        Returns:
            The image's row, the tested tiles and, with `maps`, the heatmaps.

        Raises:
            ImageError: The image cannot be scored, or is too large for `maps`.
            HfiError: The engine is closed, or its backend fails.
        """
        from hfi.detection.explain import explain_image

        return explain_image(self._detector, self._scheduler, image, maps)

    def calibrate(
        self,
        photographs: Any,
        *,
        fpr: float = DEFAULT_FPR,
        on_image: Callable[[str | None], None] = lambda error: None,
    ) -> Calibration:
        """Calibrate the verdict and the score on real images.

        Args:
            photographs: Images that no model generated, in any form that `score` accepts.
            fpr: The false positive rate. It requires at least 1 / `fpr` - 1 usable images.
            on_image: Called once for each image, with its error message or None.

        Returns:
            A calibration. Its `save` writes a file for `Engine(calibration=...)`.

        Raises:
            ValueError: `fpr` is invalid, or too few images are distinct and testable.
            HfiError: A score is not finite, or the engine is closed.
        """
        from hfi.detection.calibrator import create_calibration

        return create_calibration(self._detector, self._scheduler, photographs, fpr, on_image)

    def self_check(self) -> dict[str, float]:
        """Compare each device with the FP32 reference on a synthetic probe image.

        Returns:
            The maximum absolute error of a distance, for each ensemble and size in use.

        Raises:
            BackendError: An error exceeds the precision's tolerance.
            HfiError: The engine is closed.
        """
        return {
            str(job): max(self._scheduler.run_on_devices(partial(Executor.run_self_check, job=job)))
            for job in self._detector.jobs
        }

    def profile(self, batch: int = 1) -> dict[str, Any]:
        """Time one network call on the first device.

        Args:
            batch: The number of images. It is reduced to `current_batch` if it is larger.

        Returns:
            `batch`, as used; `seconds` by stage and `kernel_seconds` by CUDA kernel, both for one
            image; and `algorithms`, the autotuner's choice for each stage and layer.

        Raises:
            HfiError: The engine is closed, or its backend fails.
        """
        from hfi.runtime.profiling import profile_job

        job, batch_size = self._detector.jobs[0], min(batch, self.current_batch)
        function = partial(profile_job, job=job, batch_size=batch_size)
        return self._scheduler.run_on_devices(function, device_count=1)[0]

    def get_stats(self) -> EngineStats:
        """Return the queue length, the batch sizes and the device time. It never waits for a call.

        Raises:
            HfiError: The engine is closed.
        """
        return self._scheduler.get_stats()

    @property
    def current_batch(self) -> int:
        """The number of images in one network call. It decreases after an out-of-memory error."""
        return min(runner.batch_size for runner in self._method_runners)

    def warm_up(self) -> None:
        """Compile the kernels and capture the CUDA graphs, which would slow the first calls.

        Raises:
            HfiError: The engine is closed, or its backend fails.
        """
        for job in self._detector.jobs:
            self._scheduler.run_on_devices(partial(Executor.warm_up, job=job))
        self.preprocess(Image.fromarray(create_probe_images(256)[0].numpy()))
        compile_tile_kernels()

    def close(self) -> None:
        """Fail the unfinished calls, and free the weights and device memory. It is idempotent."""
        components, self._components, self._method_runners = self._components, None, []
        if components is None or components[1].is_forked():  # the threads belong to the parent
            return
        components[1].close()
        del components
        gc.collect()
        if self.devices[0] != "cpu":
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"Engine(ae={list(self.ae)}, backend={self.backend!r}, "
            f"device={self.device!r}, precision={self.precision!r})"
        )

    def _create_call(self, items: Iterable[Any], on_error: OnError) -> Call[Row]:
        require_one_of("on_error", on_error, ["raise", "report"])
        return Call(self._scheduler, iterate_submissions(items, self._detector.score_image))

    @property
    def _detector(self) -> Detector:
        return self._get_components()[0]

    @property
    def _scheduler(self) -> Scheduler:
        return self._get_components()[1]

    def _get_components(self) -> tuple[Detector, Scheduler]:
        if (components := self._components) is None:
            raise create_closed_error()
        components[1].require_same_process()
        return components


def _check_rows(rows: Generator[Row], on_error: OnError) -> Generator[Row]:
    with closing(rows):
        for index, row in enumerate(rows):
            yield _check_row(row, index, on_error)


def _check_row(row: Row, index: int, on_error: OnError) -> Row:
    if row.error and on_error == "raise":
        raise ImageError(row.error, index)
    return row
