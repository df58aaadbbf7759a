"""What a chat template gets besides the messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from llmc.errors import InputError
from llmc.runtime.text.messages import plain_data

Tools = Sequence[Mapping[str, Any]]
Documents = Sequence[Mapping[str, Any]]

_RESERVED = ("messages", "tools", "documents", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class ChatOptions:
    """`Session.encode` describes the fields."""

    tools: Tools | None = None
    documents: Documents | None = None
    template_args: Mapping[str, Any] | None = None
    continue_final_message: bool | str = False
    describe_tools: bool = False
    template: str | None = None

    def __post_init__(self) -> None:
        if not _lists_objects(self.tools):
            raise InputError('tools must be a list of JSON schemas, such as [{"type": "function", "function": {...}}].')
        if not _lists_objects(self.documents):
            raise InputError('documents must be a list of objects, such as [{"title": "...", "text": "..."}].')
        if not isinstance(self.template_args, Mapping | None):
            raise InputError('template_args must map names to values, such as {"enable_thinking": False}.')
        if reserved := [name for name in _RESERVED if name in (self.template_args or {})]:
            raise InputError(f"llmc sets the template's variable {reserved[0]} itself. Use the option for it instead.")

    @property
    def given(self) -> list[str]:
        """Returns the names of the fields that differ from their defaults."""
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    @property
    def continued_field(self) -> str | None:
        """Returns the field of the last message that the reply continues, if any."""
        if isinstance(self.continue_final_message, str):
            return self.continue_final_message
        return "content" if self.continue_final_message else None

    def variables(self) -> dict[str, Any]:
        """Returns the template's variables, in JSON types."""
        return plain_data({**(self.template_args or {}), "tools": self.tools, "documents": self.documents})


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the part of a tool or a call that holds its name. Templates take it with or without OpenAI's wrapper."""
    return tool["function"] if isinstance(tool.get("function"), Mapping) else tool


def _lists_objects(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value))
