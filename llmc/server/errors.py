"""Errors in OpenAI's form."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from llmc.errors import Error, InputError
from llmc.runtime.text.messages import PromptTooLongError

log = logging.getLogger("llmc")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Error):
    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body), self.status, self.headers, "application/json")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        routes = "/v1/models, /v1/chat/completions (POST), /v1/completions (POST) and /health"
        return ApiError(f"{error.detail}. This server has {routes}.", error.status_code, headers=error.headers)
    if isinstance(error, InputError):
        return ApiError(str(error), code="context_length_exceeded" if isinstance(error, PromptTooLongError) else None)
    log.error("A request failed: %s", error, exc_info=None if isinstance(error, Error) else error)
    return ApiError(str(error) if isinstance(error, Error) else "llmc failed. The server's log has the cause.", 500)
