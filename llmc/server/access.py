"""Who may use the server, and how much they may send."""

from __future__ import annotations

import secrets
from collections.abc import Set
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from llmc.server.errors import ApiError
from llmc.units import format_size

MAX_BODY_BYTES = 16 * 2**20
HEALTH_PATH = "/health"


class AccessCheck:
    """Middleware for the API key, and for the headers that show a request made by a foreign web page."""

    def __init__(self, app: ASGIApp, api_key: str | None, hosts: Set[str] | None) -> None:
        self._app = app
        self._api_key = api_key
        self._hosts = hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        if self._hosts is not None:
            host = f"//{headers.get('host', '')}"
            for name, url in (("Host", host), ("Origin", headers.get("origin", host))):
                if _host_name(url) not in self._hosts:
                    remedy = "Use 127.0.0.1, or start the server with --allow-host NAME."
                    return ApiError(f"The {name} header names another site. {remedy}", 403, code="host_not_allowed")
        if self._api_key is not None and path != HEALTH_PATH:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), self._api_key.encode()):
                message = "The API key is missing or wrong. Send it in the header `Authorization: Bearer KEY`."
                return ApiError(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return None


def _host_name(url: str) -> str | None:
    with suppress(ValueError):
        return urlsplit(url).hostname
    return None


async def read_body(request: Request) -> bytes:
    """Returns the body, or raises once it is known to be too large. Starlette's own limit answers in plain text."""
    too_large = ApiError(f"The request is over the limit of {format_size(MAX_BODY_BYTES)}. Send less at a time.", 413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for block in request.stream():
        body += block
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)
