"""Serves the web page and its ES modules. `main.js` lists what each module does."""

import secrets
from importlib.resources import files
from pathlib import PurePath
from string import Template

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import HTMLResponse

_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}
# Only the entry module has the nonce, and its imports inherit it. The report's frame inherits this
# policy, and has inline styles.
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'self' 'unsafe-inline'; "
    "img-src blob: data:; connect-src 'self'; base-uri 'none'"
)
_HEADERS = {"Cache-Control": "no-cache"}  # an upgrade must not mix old and new modules


def create_page_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    template = Template((files(__name__) / "index.html").read_text("utf-8"))
    assets = {
        file.name: (file.read_bytes(), media_type)
        for file in (*files(__name__).iterdir(), files("hfi.apps.report") / "style.css")
        if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
    }

    @router.get("/")
    async def get_page() -> HTMLResponse:
        nonce = secrets.token_urlsafe()
        policy = {"Content-Security-Policy": _CONTENT_SECURITY_POLICY.format(nonce=nonce)}
        return HTMLResponse(template.substitute(nonce=nonce), headers=_HEADERS | policy)

    @router.get("/page/{name}")
    async def get_asset(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        content, media_type = assets[name]
        return Response(content, headers=_HEADERS, media_type=media_type)

    return router
