"""The session behind the server, and what both kinds of completion share."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from llmc.errors import InputError
from llmc.runtime.generation import Generation
from llmc.runtime.session import Session
from llmc.server.errors import ApiError
from llmc.server.requests import Object, Request


class Served:
    def __init__(self, session: Session, name: str, repeatable: bool) -> None:
        if session.tokenizer is None:
            raise InputError(
                f"{session.bundle.path} has no tokenizer, so it cannot be served. "
                "Export from a folder that holds the tokenizer's files."
            )
        if name in session.adapters:
            raise InputError(f"The model and an adapter are both named {name}. Rename the model with --model-name.")
        self.session = session
        self.tokenizer = session.tokenizer
        self.name = name
        self.repeatable = repeatable
        self._started = int(time.time())

    @property
    def models(self) -> list[str]:
        return [self.name, *self.session.adapters]

    def describe(self, model: str) -> Object:
        parent = self.name if self.adapter_option(model) else None
        listed = {"id": model, "object": "model", "created": self._started, "owned_by": "llmc"}
        return listed | {"parent": parent, "max_model_len": self.session.context}

    def adapter_option(self, model: str | None) -> Object:
        """Returns the session's keyword for a model's name, which is none for the base model."""
        if model is not None and model not in self.models:
            message = f"There is no model {model!r:.80}. Choose from {', '.join(self.models)}."
            raise ApiError(message, 404, param="model", code="model_not_found")
        return {} if model in (None, self.name) else {"adapter": model}


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def add(self, reply: Generation, new_prompt: bool, reused: int | None = None) -> None:
        self.completion_tokens += reply.stats.new_tokens
        if new_prompt:
            self.prompt_tokens += reply.stats.prompt_tokens
            self.cached_tokens += reply.stats.reused_tokens if reused is None else reused

    @property
    def body(self) -> Object:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


def finish_reason(reply: Generation) -> str:
    return "stop" if reply.stop_reason == "stop" else "length"


def write_response(
    request: Request, model: str, id_prefix: str, kind: str, choices: Iterable[Object], usage: Usage
) -> Iterator[bytes]:
    """Yields the response's one JSON object, or for a stream an event for each of `choices`."""
    head = {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
    if not request.stream:
        listed = sorted(choices, key=lambda choice: choice["index"])
        yield _json(head | {"choices": listed, "usage": usage.body})
        return
    counts = request.stream_options.include_usage
    for choice in choices:
        yield event(head | {"choices": [choice]} | ({"usage": None} if counts else {}))
    if counts:
        yield event(head | {"choices": [], "usage": usage.body})
    yield b"data: [DONE]\n\n"


def event(data: Object) -> bytes:
    return b"data: " + _json(data) + b"\n\n"


def _json(data: Any) -> bytes:
    # ASCII only, because some clients also split a stream at Unicode's line separators.
    return json.dumps(data, separators=(",", ":")).encode()
