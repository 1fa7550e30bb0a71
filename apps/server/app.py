"""The HTTP routes. They score uploaded bytes only: no request can name a URL or a path."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Annotated, Any, get_type_hints

import prometheus_client as prometheus
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, create_model
from starlette.exceptions import HTTPException as StarletteHTTPException

import hfi
from hfi import Engine, Row
from hfi.apps.descriptions import RowDescription, describe_row, get_family_name
from hfi.apps.server.inspection import inspect_upload
from hfi.apps.server.page import create_page_router
from hfi.apps.server.service import Service
from hfi.apps.server.uploads import UploadReader

_BINARY_SCHEMA = {"type": "string", "format": "binary"}
_FORM_SCHEMA = {
    "type": "object",
    "properties": {"files": {"type": "array", "items": _BINARY_SCHEMA}},
}
_REQUEST_BODIES = {
    "multipart/form-data": {"schema": _FORM_SCHEMA},
    "application/octet-stream": {"schema": _BINARY_SCHEMA},
}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    413: {"description": "The body is too large"},
    422: {"description": "No image could be scored"},
    429: {"description": "The queue is full"},
    503: {"description": "Warming up, or failing"},
}
# `Row`'s own fields. JSON has null where a row has NaN.
_ROW_FIELDS: dict[str, Any] = {
    name: (float | None if annotation is float else annotation, ...)
    for name, annotation in get_type_hints(Row).items()
}
ScoreResult = create_model(
    "ScoreResult",
    name=(str | None, ...),
    **_ROW_FIELDS,
    words=(RowDescription | None, None),
    sha256=(str | None, None),
    thumbnail=(str | None, None),
)


class ScoreResponse(BaseModel):
    results: list[ScoreResult]  # type: ignore[valid-type]


def create_app(
    load_engine: Callable[[], Engine],
    token: str | None = None,
    max_queue: int = 64,
    max_body: int = 64_000_000,
    on_failure: Callable[[BaseException], None] = lambda error: None,
    is_stopping: Callable[[], bool] = lambda: False,
) -> FastAPI:
    service = Service(max_queue, UploadReader(max_body, max_queue, is_stopping))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        def report_failure(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                on_failure(error)

        task = asyncio.create_task(service.run_engine(load_engine))
        task.add_done_callback(report_failure)
        yield  # resumes after the server has completed every open request
        task.cancel()
        if service.engine is not None:
            service.engine.close()

    bearer = Depends(HTTPBearer(auto_error=False))

    async def verify_token(
        credentials: Annotated[HTTPAuthorizationCredentials | None, bearer],
    ) -> None:
        # Latin-1 restores the header's raw bytes.
        received_token = credentials.credentials.encode("latin-1") if credentials else b""
        if token and not secrets.compare_digest(received_token, token.encode()):
            detail = "the bearer token is wrong" if credentials else "a bearer token is required"
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    @contextmanager
    def count_response(response: Response) -> Iterator[None]:
        try:
            yield
        except StarletteHTTPException as error:
            service.count_request(error.status_code)
            raise
        service.count_request(response.status_code or 200)

    # No Swagger page: it would load scripts from another host.
    app = FastAPI(
        title="hfi-engine",
        version=hfi.__version__,
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    auth_dependencies = [Depends(verify_token)]
    upload_route_options: dict[str, Any] = {
        "dependencies": auth_dependencies,
        "responses": _ERROR_RESPONSES,
        "openapi_extra": {"requestBody": {"required": True, "content": _REQUEST_BODIES}},
    }

    # A route's `name` determines its OpenAPI operation ID, which generated clients depend on.
    @app.post("/v1/score", name="score", response_model_exclude_unset=True, **upload_route_options)
    async def score_images(
        request: Request,
        response: Response,
        words: bool = False,
        with_hash: Annotated[bool, Query(alias="hash")] = False,
        thumbnail: bool = False,
    ) -> ScoreResponse:
        """Score the image in the body, or each file of a multipart form, in order."""
        with count_response(response):
            engine, results = service.get_engine(), []
            inspect = partial(inspect_upload, with_hash=with_hash, with_thumbnail=thumbnail)
            scored = await service.score_request(
                request, inspect if with_hash or thumbnail else None
            )
            for name, row, fields in scored:
                extra = {"words": describe_row(row, engine.ae, engine.fpr)} if words else {}
                results.append(ScoreResult(name=name, **row.record(), **extra, **fields))
            response.status_code = 422 if all(row.error for _, row, _ in scored) else 200
            return ScoreResponse(results=results)

    @app.post("/v1/explain", name="explain", response_class=HTMLResponse, **upload_route_options)
    async def explain_images(
        request: Request, response: Response, name: str = "image", sha256: str | None = None
    ) -> str:
        """Return the evidence report for the uploads. `name` is used only as a heading.

        With `sha256`, an upload with another hash is rejected with status 409.
        """
        with count_response(response):
            response.headers["Cache-Control"] = "no-store"
            return await service.explain_request(request, name, sha256)

    @app.get(
        "/v1/info",
        name="info",
        dependencies=auth_dependencies,
        responses={503: _ERROR_RESPONSES[503]},
    )
    async def get_info() -> dict[str, Any]:
        engine = await service.get_ready_engine()
        families = [get_family_name(label) for label in engine.ae]
        return {"families": families, "fpr": engine.fpr, "max_body": max_body}

    @app.get("/healthz", name="alive")
    async def check_liveness() -> dict[str, str]:
        return {"status": "alive"}

    @app.get("/readyz", name="ready", responses={503: _ERROR_RESPONSES[503]})
    async def check_readiness() -> dict[str, str]:
        engine = await service.get_ready_engine()
        return {"backend": engine.backend, "device": engine.device, "precision": engine.precision}

    @app.get("/metrics", name="metrics", dependencies=auth_dependencies)
    async def get_metrics() -> Response:
        body = prometheus.generate_latest(service.registry)
        return Response(body, media_type=prometheus.CONTENT_TYPE_LATEST)

    app.include_router(create_page_router())
    return app
