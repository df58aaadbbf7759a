"""Writes tools, calls and results as ordinary messages, for a chat template that has no place for them."""

from __future__ import annotations

import json
from typing import Any

from llmc.runtime.text.chat_options import Tools, function_of
from llmc.runtime.text.messages import TOOL_ROLES, is_text_part

Message = dict[str, Any]

_INSTRUCTIONS = """\
These functions are available, one on each line:
<tools>
{tools}
</tools>
To call one, reply with <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>. \
Its result then arrives in <tool_response> tags. If no function helps, answer directly."""


def with_tools_described(messages: list[Message], tools: Tools, takes_system: bool) -> list[Message]:
    """Returns the messages with the tools at the end of the system prompt, or else before the first message."""
    text = _INSTRUCTIONS.format(tools="\n".join(_json(function_of(tool)) for tool in tools))
    if not takes_system:
        return [messages[0] | {"content": f"{text}\n\n{_text(messages[0])}"}, *messages[1:]]
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{_text(messages[0])}\n\n{text}"}, *messages[1:]]


def with_results_as_text(messages: list[Message]) -> list[Message]:
    """Returns the messages with each run of results as one user message."""
    written: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] in TOOL_ROLES:
            earlier = [written.pop()["content"]] if index and messages[index - 1]["role"] in TOOL_ROLES else []
            result = f"<tool_response>{_text(message)}</tool_response>"
            message = {"role": "user", "content": "\n".join([*earlier, result])}
        written.append(message)
    return written


def with_calls_as_text(message: Message) -> Message:
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    functions = (function_of(call) if isinstance(call, dict) else call for call in calls)
    lines = [_text(message), *(f"<tool_call>{_json(function)}</tool_call>" for function in functions)]
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, lines))}


def _text(message: Message) -> str:
    content = message.get("content", "")
    if isinstance(content, list) and content and all(map(is_text_part, content)):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else _json(content)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
