"""The request queue of one engine, and its metrics."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import prometheus_client as prometheus
from fastapi import HTTPException, Request

from hfi import Engine, Result, Row
from hfi.apps import report
from hfi.apps.server.inspection import Inspector, verify_upload_hash
from hfi.apps.server.metrics import EngineCollector
from hfi.apps.server.uploads import CLIENT_CLOSED_REQUEST, RETRY_HEADERS, Upload, UploadReader
from hfi.common.log import log
from hfi.diagnostics import create_health_check_image

ScoredUpload = tuple[str | None, Row, dict[str, str]]  # name, row and the inspector's fields


async def _run_cancellable[T](executor: Executor | None, function: Callable[[], T]) -> T:
    """Like `run_in_executor`, but cancellation releases `function` and the data that it holds.

    An executor keeps a canceled call in its queue until a worker becomes free.
    """
    pending = [function]
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, lambda: pending.pop()())
    finally:
        pending.clear()


class Service:
    """Responds with 503 until `run_engine` has loaded the engine."""

    def __init__(self, max_queue: int, upload_reader: UploadReader) -> None:
        self._max_queue, self._upload_reader, self._queued_image_count = max_queue, upload_reader, 0
        self.engine: Engine | None = None
        self._is_failing = False  # whether the last call of the engine raised
        self._explain_pool = ThreadPoolExecutor(1, thread_name_prefix="hfi-explain")
        self._health_check_lock = asyncio.Lock()
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._request_counter = prometheus.Counter(
            "hfi_requests", "By status", ["status"], registry=registry
        )
        self._image_counter = prometheus.Counter(
            "hfi_images", "By outcome", ["outcome"], registry=registry
        )
        self._latency_histogram = prometheus.Histogram(
            "hfi_request_seconds", "Of admitted requests", registry=registry,
            buckets=[0.01 * 2**power for power in range(15)],
        )  # fmt: skip
        queue_gauge = prometheus.Gauge(
            "hfi_queue_images", "Queued or in progress", registry=registry
        )
        queue_gauge.set_function(lambda: self._queued_image_count)

    async def run_engine(self, load_engine: Callable[[], Engine]) -> None:
        engine = await asyncio.to_thread(load_engine)
        self.registry.register(EngineCollector(engine))
        self.engine = engine

    def get_engine(self) -> Engine:
        if self.engine is None:
            raise HTTPException(503, "it is warming up", RETRY_HEADERS)
        return self.engine

    async def get_ready_engine(self) -> Engine:
        """After a failed batch, score a synthetic image: an unready server gets no requests."""
        engine = self.get_engine()
        if self._is_failing and not self._health_check_lock.locked():
            async with self._health_check_lock:
                with suppress(Exception):
                    await self._score_images(engine, [create_health_check_image()])
        if self._is_failing:
            raise HTTPException(503, "its engine is failing", RETRY_HEADERS)
        return engine

    def count_request(self, status: int) -> None:
        self._request_counter.labels(status).inc()

    async def score_request(
        self, request: Request, inspect: Inspector | None
    ) -> list[ScoredUpload]:
        engine = self.get_engine()

        async def score_uploads(uploads: list[Upload]) -> list[ScoredUpload]:
            rows = await self._score_images(engine, [data for _, data in uploads])
            scored = []
            for (name, data), row in zip(uploads, rows, strict=True):
                self._image_counter.labels(row.verdict or "error").inc()
                fields = (
                    await _run_cancellable(None, partial(inspect, data, row)) if inspect else {}
                )
                scored.append((name, row, fields))
            return scored

        return await self._process_request(request, score_uploads)

    async def explain_request(self, request: Request, name: str, sha256: str | None) -> str:
        engine = self.get_engine()

        async def render_uploads(uploads: list[Upload]) -> str:
            sections = []
            for file_name, data in uploads:  # one call each, so that cancellation stops the rest
                if sha256 is not None:
                    await _run_cancellable(None, partial(verify_upload_hash, data, sha256))
                # No heatmap: its cost grows with the image area, and would delay other requests.
                call = partial(report.create_section, engine, file_name or name, data, maps=False)
                sections.append(await _run_cancellable(self._explain_pool, call))
            if all("error" in section for section in sections):
                raise HTTPException(422, sections[0]["error"])
            return await asyncio.to_thread(report.render_report, engine, sections)

        return await self._process_request(request, render_uploads)

    async def _score_images(self, engine: Engine, images: list[object]) -> Result:
        try:
            result = await engine.score_async(images, on_error="report")
        except Exception:
            self._is_failing = True
            raise
        if not all(result.error):  # an invalid image does not reach the device
            self._is_failing = False
        return result

    async def _process_request[T](
        self, request: Request, handle_uploads: Callable[[list[Upload]], Awaitable[T]]
    ) -> T:
        """Run `handle_uploads` within the queue limit. Cancel it if the client disconnects."""
        self._require_capacity(1)  # before the body is read, so that a rejection is fast
        async with self._upload_reader.read_uploads(request) as uploads:
            with self._reserve_capacity(len(uploads)), self._latency_histogram.time():
                handler_task = asyncio.ensure_future(handle_uploads(uploads))
                # The body has been read, so the next message can only be a disconnect.
                disconnect_task = asyncio.ensure_future(request.receive())
                try:
                    await asyncio.wait(
                        [handler_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED
                    )
                    if not handler_task.done():
                        raise HTTPException(CLIENT_CLOSED_REQUEST)
                    return handler_task.result()
                except HTTPException:
                    raise
                except Exception as error:
                    log.error("a request failed: %s: %s", type(error).__name__, error)
                    raise HTTPException(500, "the engine failed; its log has the cause") from error
                finally:
                    disconnect_task.cancel()
                    handler_task.cancel()
                    handler_task.add_done_callback(
                        lambda task: task.cancelled() or task.exception()
                    )

    def _require_capacity(self, image_count: int) -> None:
        if self._queued_image_count + image_count > self._max_queue:
            raise HTTPException(
                429, f"the queue is full (max_queue={self._max_queue})", RETRY_HEADERS
            )

    @contextmanager
    def _reserve_capacity(self, image_count: int) -> Iterator[None]:
        self._require_capacity(image_count)
        self._queued_image_count += image_count
        try:
            yield
        finally:
            self._queued_image_count -= image_count
