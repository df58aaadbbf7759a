"""Leaves a chat's last message open, so that the reply continues it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from llmc.errors import InputError
from llmc.runtime.text.messages import REASONING_FIELDS, is_text_part

_END = "LLMC_END_OF_OPEN_MESSAGE"


def mark_end(message: dict[str, Any], field: str) -> dict[str, Any]:
    """Returns the message with a mark after the field's text. A space follows it, to show if the template trims."""
    value = message.get(field)
    if isinstance(value, str):
        names = [name for name in REASONING_FIELDS if name in message] if field in REASONING_FIELDS else [field]
        return message | dict.fromkeys(names, f"{value}{_END} ")
    places = [index for index, part in enumerate(value) if is_text_part(part)] if isinstance(value, list) else []
    if not places:
        raise InputError(f"The last message has no text in {field!r:.40} to continue. Give it some.")
    parts = list(message[field])
    parts[places[-1]] = mark_end(parts[places[-1]], "text")
    return message | {field: parts}


def cut_at_mark(text: str, field: str) -> str:
    before, found, after = text.rpartition(_END)
    if not found:
        raise InputError(
            f"The model's chat template leaves out the last message's {field!r:.40}, so it cannot be continued. "
            "Give raw text (--raw)."
        )
    return before if after.startswith(" ") else before.rstrip()


def open_text(message: Mapping[str, Any], field: str) -> str:
    """Returns the text that the reply continues."""
    value = message.get(field) or ""
    if isinstance(value, str):
        return value
    return "".join(part if isinstance(part, str) else part.get("text", "") for part in value)
