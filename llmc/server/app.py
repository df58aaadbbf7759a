"""The ASGI application."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Set
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from llmc.runtime.session import Session
from llmc.server import requests
from llmc.server.access import HEALTH_PATH, AccessCheck, read_body
from llmc.server.chat_completions import ChatCompletion
from llmc.server.completions import Completion
from llmc.server.errors import ApiError, as_api_error
from llmc.server.served import Served, event
from llmc.server.worker import Worker

log = logging.getLogger("llmc")

LOCAL_HOSTS = frozenset({"127.0.0.1", "localhost", "::1"})


def create_app(
    session: Session,
    *,
    model_name: str | None = None,
    api_key: str | None = None,
    hosts: Set[str] | None = LOCAL_HOSTS,
    max_queue: int = 32,
    repeatable: bool = True,
) -> Starlette:
    """Returns the application. `hosts` holds the names that a Host or Origin header may have; None allows any."""
    served = Served(session, model_name or session.bundle.manifest.model.name, repeatable)
    worker = Worker(session.decoder, max_queue)

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok", "requests": worker.requests})

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [served.describe(name) for name in served.models]})

    async def model(request: Request) -> Response:
        return JSONResponse(served.describe(request.path_params["name"]))

    async def refuse(request: Request, error: Exception) -> Response:
        return as_api_error(error).response()

    routes = [
        Route(HEALTH_PATH, health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route(
            "/v1/chat/completions", _Endpoint(served, worker, requests.ChatRequest, ChatCompletion), methods=["POST"]
        ),
        Route("/v1/completions", _Endpoint(served, worker, requests.CompletionRequest, Completion), methods=["POST"]),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(AccessCheck, api_key, hosts)],
        exception_handlers={ApiError: refuse, HTTPException: refuse},
    )


class _Job(Protocol):
    def run(self) -> Iterator[bytes]: ...


class _Endpoint:
    """Answers a request, and cancels that as soon as the client leaves, whether it is waiting, streaming or neither."""

    def __init__(
        self, served: Served, worker: Worker, body: type[requests.Request], job: Callable[[Served, Any], _Job]
    ) -> None:
        self._served, self._worker, self._body, self._job = served, worker, body, job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def noting(message: Message) -> None:
            nonlocal begun
            begun = True
            await send(message)

        try:
            await self._handle(scope, receive, noting)
        except asyncio.CancelledError:  # only a shutdown does this, and uvicorn would print a traceback
            stopping = ApiError("The server is shutting down. Send the request again once it is back.", 503)
            if not begun:
                raise stopping from None
            await send({"type": "http.response.body", "body": event(stopping.body)})

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await read_body(Request(scope, receive))
        except ClientDisconnect:
            return
        with self._worker.place():
            # A thread cannot be cancelled, so the request keeps its place until this ends.
            try:
                request, job = await self._worker.prepare(partial(self._prepare, body))
            except Exception as error:
                raise as_api_error(error) from None
            began = time.perf_counter()
            answering = asyncio.create_task(self._answer(job, request.stream, scope, receive, send))
            leaving = asyncio.ensure_future(receive())  # after the body, only the connection's end can come
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                outcome = "done" if answering.done() else "dropped"
                answering.cancel()
                leaving.cancel()
            labels = f" {request.labels!r:.300}" if request.labels else ""
            log.info("%s %s in %.2f s%s", scope["path"], outcome, time.perf_counter() - began, labels)
            if outcome == "done":
                answering.result()

    def _prepare(self, body: bytes) -> tuple[requests.Request, _Job]:
        request = requests.parse_body(self._body, body)
        return request, self._job(self._served, request)

    async def _answer(self, job: _Job, stream: bool, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._worker.run(job.run())) as items:
            try:
                first = await anext(items)
            except Exception as error:
                raise as_api_error(error) from None
            if stream:
                headers = {"Cache-Control": "no-cache"}
                await StreamingResponse(_events(first, items), 200, headers, "text/event-stream").stream_response(send)
            else:
                await Response(first, media_type="application/json")(scope, receive, send)


async def _events(first: bytes, others: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    try:
        async for item in others:
            yield item
    except Exception as error:  # the status has been sent
        yield event(as_api_error(error).body)
