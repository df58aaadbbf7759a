"""Renders a model's chat template as transformers does. The template is a stranger's code, so it runs in a sandbox."""

from __future__ import annotations

import json
import time
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from llmc.errors import InputError

MAX_CHARACTERS = 2**26
MAX_SECONDS = 10
MAX_POWER_BITS = 4096


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        self._sandbox.filters["tojson"] = _to_json
        self._sandbox.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_format_now)
        try:
            self._template = self._sandbox.from_string(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"The model's chat template is not valid: {error}. Give raw text (--raw).") from error

    def render(self, messages: Sequence[Mapping[str, Any]], generation_prompt: bool) -> str:
        plain = _plain_messages(messages)
        self._sandbox.deadline = time.monotonic() + MAX_SECONDS
        parts, length = [], 0
        try:
            for part in self._template.generate(
                messages=plain, add_generation_prompt=generation_prompt, tools=None, documents=None
            ):
                parts.append(part)
                length += len(part)
                if length > MAX_CHARACTERS:
                    raise SecurityError(f"it wrote more than {MAX_CHARACTERS:,} characters")
        except Exception as error:  # a template can raise whatever Python can
            raise InputError(
                f"The model's chat template failed on these messages: {error}. Change them, or give raw text (--raw)."
            ) from error
        return "".join(parts)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Adds limits on time and size to Jinja's limits on access."""

    intercepted_binops = frozenset({"*", "**"})
    deadline = float("inf")

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if time.monotonic() > self.deadline:
            raise SecurityError(f"it ran for more than {MAX_SECONDS} seconds")
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left)):
            if isinstance(value, str | list | tuple) and isinstance(count, int) and len(value) * count > MAX_CHARACTERS:
                raise SecurityError("it builds too large a value")
        whole_power = operator == "**" and isinstance(left, int) and isinstance(right, int)
        if whole_power and left.bit_length() * right > MAX_POWER_BITS:
            raise SecurityError("it builds too large a number")
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A copy made of JSON's types, so the template can reach no method of the caller's objects."""
    expected = 'Give a list such as [{"role": "user", "content": "Hello"}].'
    if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise InputError(f"A chat needs at least one message, and each needs a role. {expected}")
    plain = [{key: value for key, value in message.items() if value is not None} for message in messages]
    if not all(isinstance(message.get("content"), str | list) or "tool_calls" in message for message in plain):
        raise InputError(f"Each chat message needs text as its content. {expected}")
    try:
        return json.loads(json.dumps(plain))
    except (TypeError, ValueError) as error:
        raise InputError(f"Chat messages must hold plain data: {error}. {expected}") from error


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
