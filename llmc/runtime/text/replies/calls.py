"""Brings tool calls into transformers' form, with the types that each tool's schema asks for."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

from llmc.runtime.text.chat_options import Tools, function_of
from llmc.runtime.text.replies.bodies import load_json

_NAME_KEYS, _ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "object": (dict,),
    "array": (list,),
}
_PYTHON_SPELLINGS = {"True": "true", "False": "false", "None": "null"}


def new_call_id() -> str:
    """Returns nine letters and digits, the only form that Mistral's templates accept."""
    return secrets.token_hex(5)[:9]


def typed_calls(written: Any, tools: Tools) -> list[dict[str, Any]]:
    """Returns the calls that a model wrote. Raises ValueError unless each is a call of one of the tools."""
    schemas = {str(function.get("name")): function.get("parameters") for function in map(function_of, tools)}
    calls = []
    for call in written if isinstance(written, list) and written else [written]:
        function = function_of(call) if isinstance(call, dict) else {}
        name = next((function[key] for key in _NAME_KEYS if key in function), None)
        arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if key in function), {})
        if isinstance(arguments, str):
            arguments = load_json(arguments)
        if not isinstance(name, str) or name not in schemas or not isinstance(arguments, dict):
            raise ValueError("not a call of a known tool")
        properties = _member(schemas[name], "properties")
        typed = {key: _cast(value, _types(_member(properties, key), schemas[name])) for key, value in arguments.items()}
        calls.append({"type": "function", "function": {"name": name, "arguments": typed}})
    return calls


def _member(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def _types(schema: Any, root: Any) -> list[Any]:
    """Returns the JSON types that a schema allows. Only one reference is followed, since references may loop."""
    if isinstance(reference := _member(schema, "$ref"), str):
        return _types(reduce(_member, reference.split("/")[1:], root), None) or ["object"]
    listed = _member(schema, "enum") or [_member(schema, "const")]
    kinds = {type(value) for value in listed if value is not None} if isinstance(listed, list | tuple) else set()
    declared = _member(schema, "type") or [name for name, held in _PYTHON_TYPES.items() if kinds & set(held)]
    unions = (_member(schema, key) for key in ("anyOf", "oneOf"))
    choices = [choice for union in unions if isinstance(union, list | tuple) for choice in union]
    own = list(declared) if isinstance(declared, list | tuple) else [declared]
    own += ["null"] * bool(_member(schema, "nullable"))
    return own + [name for choice in choices for name in _types(choice, root)]


def _cast(value: Any, types: list[Any]) -> Any:
    """Reads text as JSON where the schema allows no string. Tag styles write every value as text."""
    if isinstance(value, str) and "string" not in types:
        with suppress(ValueError):
            parsed = load_json(_PYTHON_SPELLINGS.get(value.strip(), value))
            if "integer" in types and isinstance(parsed, float) and parsed.is_integer():
                return int(parsed)
            if any(type(parsed) in kinds for name, kinds in _PYTHON_TYPES.items() if name in types):
                return parsed
    return value
