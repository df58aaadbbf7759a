"""Readers for the text between two markers, under the names that a `response_template` uses. They raise ValueError."""

from __future__ import annotations

import ast
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import regex

from llmc.runtime.text.replies.layout import MATCH_SECONDS, compile_pattern

Settings = Mapping[str, Any]

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_CALLED_NAME = compile_pattern(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|(?P<name>[\w.-]++)(?=\s*\()""")


def load_json(text: str) -> Any:
    return _plain(json.loads(text, strict=False))


def _plain(value: Any) -> Any:
    """Returns the value if JSON in UTF-8 can hold it, which rules out NaN, sets and lone surrogates."""
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except TypeError as error:
        raise ValueError(str(error)) from None


def read_json_values(text: str) -> list[Any]:
    """Returns the values in a row of them, such as one on each line. A list counts as its items."""
    decoder, values, rest = json.JSONDecoder(strict=False), [], text.strip()
    while rest:
        value, end = decoder.raw_decode(rest)
        values += value if isinstance(value, list) else [value]
        rest = rest[end:].lstrip(";, \t\r\n")
    return _plain(values)


def _text(text: str, settings: Settings) -> str:
    return text.strip() if settings.get("strip", True) else text


def _json(text: str, settings: Settings) -> Any:
    """Reads JSON, or a dialect of it with bare keys or other string delimiters."""
    strings = [f"{regex.escape(a)}(?P<string>.*?){regex.escape(b)}" for a, b in settings.get("string_delims", ())]
    keys = [r"(?<=[{,]\s*)(?P<string>\w+)(?=\s*:)"] if settings.get("unquoted_keys") else []
    tokens = compile_pattern("|".join([*strings, *keys, r'"(?:[^"\\]|\\.)*"']))

    def quoted(match: regex.Match[str]) -> str:
        string = match.groupdict().get("string")
        return match[0] if string is None else json.dumps(string)

    try:
        return load_json(tokens.sub(quoted, text, timeout=MATCH_SECONDS))
    except ValueError:
        if settings.get("allow_non_json"):
            return _text(text, settings)
        raise


def _value(text: str, reader: Settings | None) -> Any:
    return text if reader is None else READERS[reader.get("name", "text")](text, reader.get("args", {}))


def _tags(text: str, settings: Settings) -> dict[str, Any]:
    chooser = settings.get("value_parser_by", {})
    found: dict[str, list[Any]] = {}
    for match in compile_pattern(settings["tag_pattern"]).finditer(text, timeout=MATCH_SECONDS):
        groups = match.groupdict()
        reader = chooser.get("parsers", {}).get(groups.get(chooser.get("group")), settings.get("value_parser"))
        found.setdefault(groups["key"], []).append(_value(groups.get("value") or "", reader))
    merges = settings.get("merge_duplicates")
    return {key: values if merges and len(values) > 1 else values[-1] for key, values in found.items()}


def _lines(text: str, settings: Settings) -> dict[str, Any]:
    lines = (line.partition(settings.get("kv_sep", ":")) for line in text.split(settings.get("line_sep", "\n")))
    reader = settings.get("value_parser")
    return {_text(key, settings): _value(_text(value, settings), reader) for key, found, value in lines if found}


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _quote_name(match: regex.Match[str]) -> str:
    """A tool's name may have a hyphen, which Python would take for a subtraction."""
    return repr(match["name"]) if match["name"] else match[0]


def _python_calls(text: str, settings: Settings) -> list[dict[str, Any]]:
    """Reads `[f(a=1), g()]`. The text is parsed, and never run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes, and of calling a string
            listed = ast.parse(_CALLED_NAME.sub(_quote_name, text.strip()), mode="eval").body
        calls = []
        for call in listed.elts if isinstance(listed, ast.List) else [listed]:
            if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
                raise ValueError("not a call with keyword arguments")
            arguments = {item.arg: ast.literal_eval(_JsonConstants().visit(item.value)) for item in call.keywords}
            calls.append({"name": ast.literal_eval(call.func), "arguments": arguments})
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(str(error)) from None
    return _plain(calls)


READERS: dict[str, Callable[[str, Settings], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: _plain(float(text)),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}
