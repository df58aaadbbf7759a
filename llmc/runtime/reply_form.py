"""Decides, for one request, what its reply may be and how the reply is taken apart."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmc.errors import InputError
from llmc.runtime.constraints import Allowed
from llmc.runtime.text import ChatOptions, Messages, Tokenizer, Tools
from llmc.runtime.text.chat_options import function_of
from llmc.runtime.text.continuation import open_text
from llmc.runtime.text.replies.layout import Layout
from llmc.runtime.text.replies.markers import bare_json_calls, common_layout, written_by_prompt
from llmc.runtime.text.replies.parser import ReplyParser
from llmc.runtime.text.replies.response_template import ResponseTemplate

ToolChoice = str | Mapping[str, Any]

log = logging.getLogger("llmc")

_CALL_TAGS = ("<tool_call>", "</tool_call>")


def allowed_replies(
    tools: Tools | None, tool_choice: ToolChoice | None, json_schema: Mapping[str, Any] | None, grammar: str | None
) -> Allowed | None:
    """Returns what the reply is held to, or None if it is free."""
    if json_schema is not None and grammar is not None:
        raise InputError("A reply can follow a JSON schema or a grammar, but not both. Give one of them.")
    named = (function for function in map(function_of, tools or ()) if "name" in function)
    functions = {str(function["name"]): _arguments_schema(function.get("parameters")) for function in named}
    if tool_choice in (None, "auto", "none"):
        return None if json_schema is None and grammar is None else Allowed(json_schema, grammar, functions)
    if not functions:
        raise InputError(
            "tool_choice asks for a call, and there are no tools with a name. Give tools, or leave it out."
        )
    if json_schema is not None or grammar is not None:
        log.warning("tool_choice forces a call, so the schema or grammar of the answer has no effect.")
    if tool_choice == "required":
        return Allowed(functions=functions)
    name = function_of(tool_choice).get("name") if isinstance(tool_choice, Mapping) else tool_choice
    if not isinstance(name, str) or name not in functions:
        names = ", ".join(functions)
        raise InputError(f"tool_choice is {name!r:.60}. Choose auto, none, required, or a tool: {names:.300}.")
    return Allowed(functions={name: functions[name]})


def _arguments_schema(parameters: Any) -> Any:
    """A function takes no arguments but those that it lists, unless its schema says so."""
    schema = parameters or {"properties": {}}
    if isinstance(schema, Mapping) and "properties" in schema:
        return {"type": "object", "additionalProperties": False, **schema}
    return schema


def chat_reply_form(
    tokenizer: Tokenizer, messages: Messages, chat: ChatOptions, prompt: str, allowed: Allowed | None
) -> tuple[ReplyParser, Allowed | None]:
    """Returns the parser for the reply to this rendered prompt, and `allowed` as fitted to the model's markers."""
    tools = chat.tools or ()
    template = tokenizer.template_for(chat)
    continued = open_text(messages[-1], chat.continued_field) if chat.continued_field else ""
    layout, written = common_layout(bool(tools)), written_by_prompt(prompt, continued)
    # Tools that llmc describes are called in the style that it asks for, which the model's own layout may lack.
    described = bool(tools) and not template.reads("tools")
    if tokenizer.response_template is not None and not described:
        own = ResponseTemplate(tokenizer.response_template)
        layout, anchored = own.layout(bool(tools)), own.written(prompt)
        written = continued if anchored is None else anchored
    parser = ReplyParser(layout, tools, written)
    if allowed is None:
        return parser, None
    if continued and chat.continued_field == "content":
        raise InputError(
            "A schema, a grammar or a forced tool call covers a whole answer, so it cannot continue one that has "
            "begun. Leave out either it or continue_final_message."
        )

    # A constrained reply has no markers, except the end of reasoning that the prompt has begun.
    opened = parser.open_region()
    thinking = replace(opened, strip=True) if opened.part == "reasoning" and opened.closing_text else None
    before, after = _CALL_TAGS if described or template.mentions(_CALL_TAGS[0]) else ("", "")
    calls = (bare_json_calls(before, after),) if allowed.functions else ()
    tags = (f"{before}\n", f"\n{after}") if before else ("", "")
    fitted = replace(allowed, call_tags=tags, reasoning_end=thinking.closing_text if thinking else None)
    outside = layout.outside if thinking and layout.outside.part == "content" else Layout().outside
    return ReplyParser(Layout(calls, replace(outside, close=None)), tools, inside=thinking), fitted
