"""Finds the form in which a chat template renders each message's content: a string, a list of parts, or JSON data.

Given the wrong form, real templates raise, print a list's repr, or leave the turn empty. Their source does not show
which form they expect, so the chat is rendered with a unique number in place of each text, to see which ones appear.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from llmc.runtime.text.messages import TOOL_ROLES, is_text_part

Message = dict[str, Any]
Render = Callable[[list[Message]], str | None]  # None where the template raises
Group = tuple[str, str]  # a role, and the form in which its content was given

# For each form that content is given in, the forms to try. The first is what transformers would render.
_CHOICES = {
    "string": ("string", "parts"),
    "parts": ("parts", "string"),
    "data": ("data", "string", "parts"),
    "absent": ("absent", "string", "parts"),
}
_FIRST_MARK = 7_304_918_260_000_000
_MARK = re.compile(r"730491826\d{7}")
_UNREAD_FIELD = "llmc_unread_field"  # appears only if a template prints a whole part instead of its text


def fit_contents(messages: list[Message], render: Render) -> tuple[list[Message], set[str]]:
    """Returns the messages in the forms that render the most content, and the roles that no form renders."""
    trial = _Trial(messages, render)
    forms = {group: group[1] for group in trial.sizes}
    shown = trial.shown(forms)
    if shown != trial.sizes:
        forms, shown = _search(trial, forms, shown)
    left_out = set() if shown is None else {group[0] for group in forms if not shown[group]}
    return [_in_form(message, forms[_group(message)]) for message in messages], left_out


def _search(
    trial: _Trial, given: dict[Group, str], shown: Counter[Group] | None
) -> tuple[dict[Group, str], Counter[Group] | None]:
    """Returns the best forms and their counts. From forms that render at all, it optimizes one group at a time."""
    forms = given
    for start in ("string", "parts"):
        if shown is None:
            forms = dict.fromkeys(given, start)
            shown = trial.shown(forms)
    if shown is None:
        # The template reads the text itself, or refuses the conversation. Its own error will say which.
        return given, None
    for group in given:
        options = [forms | {group: form} for form in _CHOICES[group[1]]]
        results = [(option, shown if option == forms else trial.shown(option)) for option in options]
        forms, shown = max(((option, result) for option, result in results if result is not None), key=_total)
    return forms, shown


def _total(result: tuple[dict[Group, str], Counter[Group]]) -> int:
    return result[1].total()


class _Trial:
    def __init__(self, messages: list[Message], render: Render) -> None:
        self._render = render
        self.sizes = Counter(map(_group, messages))
        numbers = count(_FIRST_MARK)
        self._marked: list[tuple[Group, Message, set[str]]] = []
        for message in messages:
            first = next(numbers)
            marked = _with_marks(message, numbers)
            self._marked.append((_group(message), marked, set(map(str, range(first + 1, next(numbers))))))

    def shown(self, forms: dict[Group, str]) -> Counter[Group] | None:
        """Returns how many messages of each group the template shows whole, or None if it raises."""
        messages = [_in_form(message, forms[group]) for group, message, _ in self._marked]
        traps = [str(_FIRST_MARK + 9_999_999 - index) for index in range(len(messages))]
        for index, (group, _, _) in enumerate(self._marked):
            if forms[group] == "parts":
                parts = [part | {_UNREAD_FIELD: traps[index]} for part in messages[index]["content"]]
                messages[index] = messages[index] | {"content": parts}
        text = self._render(messages)
        if text is None:
            return None
        found = set(_MARK.findall(text))
        return Counter(
            group
            for (group, _, marks), trap in zip(self._marked, traps, strict=True)
            if marks <= found and trap not in found
        )


def _group(message: Message) -> Group:
    content = message.get("content")
    if content is None or isinstance(content, str):
        return message["role"], "absent" if content is None else "string"
    is_parts = isinstance(content, list) and content and all(map(is_text_part, content))
    return message["role"], "parts" if is_parts or message["role"] not in TOOL_ROLES else "data"


def _with_marks(message: Message, numbers: Iterator[int]) -> Message:
    def mark(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: mark(item) for key, item in value.items()}
        if isinstance(value, list):
            return [mark(item) for item in value]
        return str(next(numbers)) if isinstance(value, str) else next(numbers)

    content, form = message.get("content"), _group(message)[1]
    if form == "parts":
        parts = [part | {"text": mark("")} if is_text_part(part) else part for part in content or []]
        return message | {"content": parts or [{"type": "text", "text": ""}]}
    if form == "data" and not content:  # an empty list or object has nothing to mark, but must be shown too
        content = {"result": 0} if isinstance(content, dict) else [0] if isinstance(content, list) else content
    return message if content in (None, "") else message | {"content": mark(content)}


def _in_form(message: Message, form: str) -> Message:
    given, content = _group(message)[1], message.get("content", "")
    if form == given:
        return message if content or given != "parts" else message | {"content": [{"type": "text", "text": ""}]}
    if given == "parts":
        # Templates that take strings have a field of their own for reasoning.
        if thinking := "".join(part["thinking"] for part in content if not is_text_part(part)):
            message = {"reasoning_content": thinking} | message
        content = "".join(part["text"] for part in content if is_text_part(part))
    elif given == "data":
        content = json.dumps(content, ensure_ascii=False)
    return message | {"content": content if form == "string" else [{"type": "text", "text": content}]}
