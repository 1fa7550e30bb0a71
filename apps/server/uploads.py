"""Reads request bodies. An upload uses no queue capacity, so a stalled one blocks no other."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from fastapi import HTTPException, Request
from python_multipart.multipart import parse_options_header
from starlette.datastructures import UploadFile
from starlette.types import Message

from hfi.common.text import escape_surrogates

UPLOAD_TIMEOUT_SECONDS = 60
RETRY_HEADERS = {"Retry-After": "1"}
CLIENT_CLOSED_REQUEST = 499  # nginx's status, for the metrics; no client receives it
_MAX_BUFFERED_BODIES = 16  # times `max_body`, summed over all requests
_POLL_INTERVAL_SECONDS = 0.25

Upload = tuple[str | None, bytes]


class UploadReader:
    def __init__(self, max_body: int, max_files: int, is_stopping: Callable[[], bool]) -> None:
        self.max_body, self._max_files, self._is_stopping = max_body, max_files, is_stopping
        self._buffered_bytes = 0

    @asynccontextmanager
    async def read_uploads(self, request: Request) -> AsyncIterator[list[Upload]]:
        """Yield the image in the body, or each file of a multipart form."""
        self._check_body_size(int(request.headers.get("content-length", 0)))
        chunks: list[bytes] = []
        uploads: list[Upload] = []
        body_size, has_more_body = 0, True
        deadline = time.monotonic() + UPLOAD_TIMEOUT_SECONDS
        try:
            while has_more_body:
                if self._is_stopping():
                    deadline = min(deadline, time.monotonic() + 2)
                if time.monotonic() > deadline:
                    raise HTTPException(408, "the upload timed out")
                try:
                    message = await asyncio.wait_for(request.receive(), _POLL_INTERVAL_SECONDS)
                except TimeoutError:
                    continue
                if message["type"] == "http.disconnect":
                    raise HTTPException(CLIENT_CLOSED_REQUEST)
                chunks.append(message.pop("body", b""))
                body_size += len(chunks[-1])
                has_more_body = message.get("more_body", False)
                self._buffered_bytes += len(chunks[-1])
                self._check_body_size(body_size)  # a chunked body declares no length
                if self._buffered_bytes > _MAX_BUFFERED_BODIES * self.max_body:
                    raise HTTPException(
                        429,
                        f"concurrent uploads exceed {_MAX_BUFFERED_BODIES} times max_body",
                        RETRY_HEADERS,
                    )
            uploads = await self._parse_body(request, b"".join(chunks))
            chunks.clear()
            yield uploads
        finally:
            self._buffered_bytes -= body_size
            # A traceback can keep this frame and the caller's alive until the next collection.
            chunks.clear()
            uploads.clear()

    def _check_body_size(self, body_size: int) -> None:
        if body_size > self.max_body:
            raise HTTPException(
                413, f"the body exceeds max_body={self.max_body} bytes; got at least {body_size}"
            )

    async def _parse_body(self, request: Request, body: bytes) -> list[Upload]:
        content_type, options = parse_options_header(request.headers.get("content-type"))
        if not content_type.lower().startswith(b"multipart/"):
            return [(None, body)]
        # The parser would silently drop the incomplete file.
        if b"\r\n--" + options.get(b"boundary", b"") + b"--" not in body:
            raise HTTPException(400, "the form is truncated: it has no closing boundary")

        async def replay_body() -> Message:
            return {"type": "http.request", "body": body}

        async with Request(request.scope, replay_body).form(max_files=self._max_files) as form:
            parts = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
            if not parts or len(parts) < len(form.multi_items()):
                raise HTTPException(
                    400,
                    "the form must have at least one file and no other fields; "
                    f"got {len(parts)} files in {len(form.multi_items())} fields",
                )
            return [(escape_surrogates(part.filename or ""), await part.read()) for part in parts]
