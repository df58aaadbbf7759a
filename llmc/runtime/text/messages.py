"""Validates chat messages and copies them into JSON types, so that no template can reach the caller's objects."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from llmc.errors import InputError

Messages = Sequence[Mapping[str, Any]]

MAX_INPUT_CHARACTERS = 2**24
MAX_DEPTH = 100
VALUE_COST = 64  # each string, number, list and object counts as this many characters, besides its text

TOOL_ROLES = frozenset({"tool", "ipython", "function", "observation"})
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_EXPECTED = 'Give a list such as [{"role": "user", "content": "Hello"}].'
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA = re.compile(r"(?:input_)?(image|audio|video)(?:s|_url)?")
_MEDIA_FIELDS = {"type", "url", "path", "data", "base64", "source", "detail", "mimeType", "mime_type"}


class PromptTooLongError(InputError):
    """The prompt does not fit the KV cache, or is over the limit for any chat."""


def plain_messages(messages: Messages) -> list[dict[str, Any]]:
    """Returns a checked copy. Fields that are None are left out, as in transformers."""
    if not isinstance(messages, Sequence) or not messages:
        raise InputError(f"A chat needs at least one message, and each needs a role. {_EXPECTED}")
    copier = _Copier()
    return [copier.copy(_checked(message, number)) for number, message in enumerate(messages, 1)]


def plain_data(value: Any) -> Any:
    """Returns a copy, in JSON types, of another template input, such as the tools."""
    return _Copier().copy(value)


def is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TEXT_TYPES and isinstance(part.get("text"), str)


def _checked(given: Any, number: int) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise InputError(f"Chat message {number} has no role. {_EXPECTED}")
    message = {key: value for key, value in given.items() if value is not None}
    # Templates read the first two names, and transformers fills both from any of the three.
    if reasoning := [message[name] for name in REASONING_FIELDS if name in message]:
        message.setdefault("thinking", reasoning[0])
        message["reasoning_content"] = reasoning[0]
    content = message.get("content")
    parts = content if isinstance(content, list | tuple) else []
    if len(parts) * VALUE_COST > MAX_INPUT_CHARACTERS:
        raise _too_large()
    attached = {key: value for key, value in message.items() if not (isinstance(value, list | str) and not value)}
    if kind := _media_key(attached):
        raise _not_text(number, f"has {kind} attached")
    if message["role"] in TOOL_ROLES and content is not None:
        # A tool's result may be any JSON, so a part counts as media only if it has nothing but media fields.
        for part in parts:
            kind = _media_type(part)
            if kind and all(key in _MEDIA_FIELDS or _MEDIA.fullmatch(str(key)) for key in part):
                raise _not_text(number, f"has a part of type {kind!r}")
    elif isinstance(content, list | tuple):
        message["content"] = [_checked_part(part, number) for part in content]
    elif kind := _media_type(content):
        raise _not_text(number, f"has a part of type {kind!r}")
    elif not isinstance(content, str) and (content is not None or not {"tool_calls", "tool_responses"} & set(message)):
        raise InputError(f"Chat message {number} needs text as its content. {_EXPECTED}")
    return message


def _checked_part(part: Any, number: int) -> Mapping[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        raise InputError(f"Chat message {number} has a part that is not text: {type(part).__name__}. {_EXPECTED}")
    kind = part.get("type", "text")
    media = _media_key({key: value for key, value in part.items() if value is not None})
    if media or kind not in (*_TEXT_TYPES, "thinking"):
        raise _not_text(number, f"has a part of type {reprlib.repr(media or kind)}")
    field = "thinking" if kind == "thinking" else "text"
    if not isinstance(part.get(field), str):
        raise InputError(f'Chat message {number} has a part without text. Give {{"type": "text", "text": "Hello"}}.')
    return {**part, "type": field}


def _media_key(fields: Mapping[Any, Any]) -> str | None:
    return next((match[1] for key in fields if (match := _MEDIA.fullmatch(str(key)))), None)


def _media_type(part: Any) -> str | None:
    kind = part.get("type") if isinstance(part, Mapping) else None
    return match[1] if isinstance(kind, str) and (match := _MEDIA.fullmatch(kind)) else None


def _not_text(number: int, fault: str) -> InputError:
    return InputError(
        f"Chat message {number} {fault}, and a bundle takes text only: "
        "an export keeps only the text tower of a multimodal model. Remove it."
    )


def _too_large() -> PromptTooLongError:
    return PromptTooLongError(
        f"The prompt is over the limit of {MAX_INPUT_CHARACTERS:,} characters for a chat. Shorten it."
    )


class _Copier:
    """Copies JSON data, and stops as soon as it has seen more than the limit."""

    def __init__(self) -> None:
        self._room = MAX_INPUT_CHARACTERS

    def copy(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise InputError(f"Chat messages are nested over {MAX_DEPTH} deep, or contain a cycle. {_EXPECTED}")
        self._room -= VALUE_COST + (len(value) if isinstance(value, str) else 0)
        if self._room < 0:
            raise _too_large()
        if isinstance(value, str):
            return str.__str__(value)  # an enumeration's member becomes its text
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        if isinstance(value, list | tuple):
            return [self.copy(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            return {
                self.copy(key if isinstance(key, str) else str(key)): self.copy(value[key], depth + 1) for key in value
            }
        raise InputError(f"Chat messages must hold plain data, not {type(value).__name__}. {_EXPECTED}")
