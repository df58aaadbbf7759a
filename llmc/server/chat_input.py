"""Turns the fields of a chat request into the forms that chat templates read."""

from __future__ import annotations

from typing import Any

from llmc.runtime.text.chat_template import ChatTemplate
from llmc.runtime.text.replies.bodies import load_json
from llmc.server.errors import ApiError
from llmc.server.requests import ChatRequest, Object

_ROLES = ("system", "developer", "user", "assistant", "tool")


def template_messages(request: ChatRequest, template: ChatTemplate) -> list[Object]:
    messages = []
    for number, given in enumerate(request.messages):
        message, where = dict(given), f"messages.{number}"
        if message.get("role") not in _ROLES:
            raise ApiError(f"{where}.role must be one of {', '.join(_ROLES)}.", param="messages")
        if message.get("function_call") is not None:
            raise ApiError(f"llmc does not support {where}.function_call. Use tool_calls.", param="messages")
        if message["role"] == "developer" and not template.mentions("developer"):
            message["role"] = "system"
        # Some templates take even an empty list for a call.
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = _with_parsed_arguments(calls, where)
        messages.append(message)
    return messages


def _with_parsed_arguments(calls: Any, where: str) -> list[Object]:
    """OpenAI's API has a call's arguments as JSON text, and templates expect an object."""
    try:
        parsed = []
        for call in calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            arguments = load_json(arguments or "{}") if isinstance(arguments, str) else arguments
            parsed.append(call | {"function": {"name": name, "arguments": arguments}})
    except (KeyError, TypeError, ValueError, RecursionError):
        message = f"Each of {where}.tool_calls needs a function with a name, and arguments that are valid JSON."
        raise ApiError(message, param="messages") from None
    return parsed


def template_args(request: ChatRequest, template: ChatTemplate) -> Object:
    effort, variables = request.reasoning_effort, {}
    if request.documents and not template.reads("documents"):
        raise ApiError("This model's chat template takes no documents. Put them in a message.", param="documents")
    if effort is not None and template.reads("reasoning_effort"):
        variables["reasoning_effort"] = effort
    if effort == "none" and template.reads("enable_thinking"):
        return variables | {"enable_thinking": False} | request.chat_template_kwargs
    if effort is not None and not variables:
        message = f"This model's chat template has no reasoning effort {effort!r:.20}. Leave reasoning_effort out."
        raise ApiError(message, param="reasoning_effort", code="unsupported_parameter")
    return variables | request.chat_template_kwargs
