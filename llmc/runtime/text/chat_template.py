"""A model's chat template. It is untrusted code, so it runs in a sandbox with time and memory limits."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any

from llmc.errors import InputError
from llmc.runtime.text.chat_options import ChatOptions
from llmc.runtime.text.content_forms import Render, fit_contents
from llmc.runtime.text.continuation import cut_at_mark, mark_end
from llmc.runtime.text.messages import Messages, plain_messages
from llmc.runtime.text.sandbox_process import SandboxProcess
from llmc.runtime.text.tool_prompt import with_calls_as_text, with_results_as_text, with_tools_described

log = logging.getLogger("llmc")

MAX_SECONDS = 10
_REMEMBERED_WARNINGS = 100
_TRIAL_TEXT = "Trial system prompt"


class TemplateLimitError(InputError):
    """A template exceeded its time, memory or length limit."""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        self._source = source
        self._special_tokens = dict(special_tokens)
        self._sandbox = SandboxProcess()
        self._names = frozenset(re.findall(r"\w+", source))
        # A key or an attribute is no variable: Phi-4-mini reads `message['tools']`, and never `tools`.
        self._variables = frozenset(re.findall(r"""(?<![\w.'"])\w+""", source))
        self._warnings: set[str] = set()

    def mentions(self, word: str) -> bool:
        """Returns whether a marker or a name occurs in the template."""
        return word in (self._names if word.isidentifier() else self._source)

    def reads(self, variable: str) -> bool:
        """Returns whether the template may read a variable. If not, the variable has no effect."""
        return variable in self._variables

    @property
    def date_patterns(self) -> list[str]:
        """Returns the strftime patterns in which the template writes a whole date."""
        patterns = re.findall(r"""strftime_now\(\s*["']([^"'\\]*)["']""", self._source)
        return [pattern for pattern in patterns if "%Y" in pattern and "%d" in pattern]

    def render(self, messages: Messages, generation_prompt: bool, options: ChatOptions | None = None) -> str:
        """Returns the text of a conversation, with each message's content in a form that the template can show."""
        options = options or ChatOptions()
        given = options.variables()
        plain = plain_messages(messages)
        for name, value in given.items():
            if name != "tools" and value is not None and not self.reads(name):
                self._warn_once(f"The model's chat template does not read {name!r:.40}, so that has no effect.")
        generation_prompt = generation_prompt and not options.continued_field
        variables = self._special_tokens | given | {"add_generation_prompt": generation_prompt}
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

        plain = self._with_tools_shown(plain, given["tools"], options.describe_tools, text_or_none)
        fitted, left_out = fit_contents(plain, text_or_none)
        if field := options.continued_field:
            fitted[-1] = mark_end(fitted[-1], field)
        rendered, text = attempt(fitted)
        if not rendered:
            raise InputError(
                f"The model's chat template failed on these messages: {text}. Change them, or give raw text (--raw)."
            )
        for role in sorted(left_out):
            self._warn_once(f"The model's chat template leaves out the content of messages with the role {role!r:.40}.")
        return cut_at_mark(text, field) if field else text

    def _with_tools_shown(
        self, messages: list[dict[str, Any]], tools: Any, describe: bool, render: Render
    ) -> list[dict[str, Any]]:
        if describe and not self.mentions("tool_calls"):
            messages = [with_calls_as_text(message) for message in messages]
            if not (self.mentions('"tool"') or self.mentions("'tool'")):  # the role
                messages = with_results_as_text(messages)
        if not tools or self.reads("tools"):
            return messages
        outcome = "llmc describes them in the prompt" if describe else "the model does not see them"
        remedy = "" if describe else " Pass describe_tools=True to put them in the prompt."
        self._warn_once(f"The model's chat template has no place for tools, so {outcome}.{remedy}")
        if not describe:
            return messages
        trial = [{"role": "system", "content": _TRIAL_TEXT}, {"role": "user", "content": "?"}]
        return with_tools_described(messages, tools, takes_system=_TRIAL_TEXT in (render(trial) or ""))

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            log.warning("%s", warning)
            if len(self._warnings) >= _REMEMBERED_WARNINGS:  # a server's clients choose the names in them
                self._warnings.clear()
            self._warnings.add(warning)
