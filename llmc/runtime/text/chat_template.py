"""A model's chat template. It is untrusted code, so it runs in a sandbox with time and memory limits."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from llmc.errors import InputError
from llmc.runtime.text.content_forms import fit_contents
from llmc.runtime.text.messages import Messages, plain_data, plain_messages
from llmc.runtime.text.sandbox_process import SandboxProcess

log = logging.getLogger("llmc")

MAX_SECONDS = 10

Tools = Sequence[Mapping[str, Any]]


class TemplateLimitError(InputError):
    """A template exceeded its time, memory or length limit."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._source = source
        self._special_tokens = dict(special_tokens)
        self._sandbox = SandboxProcess()
        self._reported_roles: set[str] = set()

    def render(self, messages: Messages, generation_prompt: bool, tools: Tools | None = None) -> str:
        """Returns the text of a conversation, with each message's content in a form that the template can show."""
        plain = plain_messages(messages)
        variables = self._special_tokens | {
            "add_generation_prompt": generation_prompt,
            "tools": _plain_tools(tools),
            "documents": None,
        }
        seconds_left: float = MAX_SECONDS  # for the trial renderings and the real one together

        def attempt(conversation: list[dict[str, Any]]) -> tuple[bool, str]:
            nonlocal seconds_left
            outcome, text, spent = self._sandbox.render(
                self._source, variables | {"messages": conversation}, seconds_left
            )
            seconds_left -= spent
            if outcome == "invalid":
                raise InputError(f"The model's chat template is not valid: {text}. Give raw text (--raw).")
            if outcome in ("late", "overstepped"):
                cause = text or f"it ran for more than {MAX_SECONDS} seconds"
                raise TemplateLimitError(f"The model's chat template was stopped: {cause}. Give raw text (--raw).")
            return outcome == "text", text

        def text_or_none(conversation: list[dict[str, Any]]) -> str | None:
            rendered, text = attempt(conversation)
            return text if rendered else None

        fitted, left_out = fit_contents(plain, text_or_none)
        rendered, text = attempt(fitted)
        if not rendered:
            raise InputError(
                f"The model's chat template failed on these messages: {text}. Change them, or give raw text (--raw)."
            )
        for role in sorted(left_out - self._reported_roles):
            log.warning("The model's chat template leaves out the content of messages with the role %.40r.", role)
        self._reported_roles |= left_out
        return text


def _plain_tools(tools: Tools | None) -> Any:
    if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)):
        raise InputError('tools must be a list of JSON schemas, such as [{"type": "function", "function": {...}}].')
    return plain_data(tools)
