"""The common ways of marking reasoning and tool calls, for models that have no `response_template`."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import regex

from llmc.runtime.text.replies.bodies import READERS, load_json, read_json_values
from llmc.runtime.text.replies.layout import CallReader, Layout, Match, Region, compile_pattern

Groups = Mapping[str, str]

_GAP = r"\s{0,16}"  # the white space around a marker belongs to it
_NAME = r"(?P<name>[\w.-]{1,128})"
_TURN = r"(?:<\|start\|>assistant)?"  # gpt-oss starts a new message for each part

_REASONING = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
_ANSWERS = {
    r"<\|START_(?:RESPONSE|TEXT)\|>": r"<\|END_(?:RESPONSE|TEXT)\|>",
    rf"{_TURN}<\|channel\|>(?:final|commentary)<\|message\|>": r"<\|(?:end|return)\|>",
}

# Each gives the pattern of one call, and that of one argument inside it.
_TAG_STYLES = (
    (rf"<function={_NAME}>(?P<body>.*?)</function>", r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"),
    (
        rf'<[^\s<>]*invoke name="{_NAME}">(?P<body>.*?)</[^\s<>]*invoke>',
        r'<[^\s<>]*parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</[^\s<>]*parameter>',
    ),
)
# GLM's call has no end of its own, so only the region's closing marker shows that it is whole.
_OPEN_STYLE = (
    rf"\A\s*{_NAME}\s*(?P<body><arg_key>.*|\Z)",
    r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
)


def _row_of(call: str, body: str) -> list[Match]:
    """Returns the matches of a call's pattern. Other text among them is a broken call, which must not vanish."""
    matches = list(compile_pattern(call).finditer(body))
    if matches and compile_pattern(call).sub("", body).strip():
        raise ValueError("a call is malformed")
    return matches


def _json_or_tags(body: str, groups: Groups) -> list[Any]:
    if body.lstrip().startswith(("{", "[")):
        return read_json_values(body)
    for call, argument in (*_TAG_STYLES, _OPEN_STYLE) if "closed" in groups else _TAG_STYLES:
        if matches := _row_of(call, body):
            return [_tagged_call(match["name"], match["body"], argument) for match in matches]
    raise ValueError("no known style")


def _tagged_call(name: str, body: str, argument: str) -> dict[str, Any]:
    if compile_pattern(argument).sub("", body).strip():
        raise ValueError("an argument is malformed")
    return {"name": name, "arguments": READERS["xml-inline"](body, {"tag_pattern": argument})}


def _named(body: str, groups: Groups) -> dict[str, Any]:
    return {"name": groups["name"], "arguments": load_json(body)}


def _each(call: str) -> CallReader:
    """Returns a reader for a row of calls, each of which matches a pattern with a `name` and a JSON `body`."""
    return lambda body, _: [_named(match["body"], match.groupdict()) for match in _row_of(call, body)]


def _gemma(body: str, groups: Groups) -> dict[str, Any]:
    dialect = {"unquoted_keys": True, "string_delims": [('<|"|>', '<|"|>')]}
    return {"name": groups["name"], "arguments": READERS["json"](body, dialect)}


def _minicpm(body: str, groups: Groups) -> dict[str, Any]:
    argument = r'<param name="(?P<key>[^"]+)">(?:<!\[CDATA\[(?P<value>.*?)\]\]>|(?P<value>.*?))</param>'
    return _tagged_call(groups["name"], body, argument)


def _apertus(body: str, groups: Groups) -> list[Any]:
    calls = read_json_values(body)
    if not all(isinstance(call, dict) for call in calls):
        raise ValueError("not a list of objects")
    return [{"name": name, "arguments": arguments} for call in calls for name, arguments in call.items()]


def _python(body: str, groups: Groups) -> list[Any]:
    is_json = regex.match(r"\s*\[?\s*\{", body)
    return read_json_values(body) if is_json else READERS["python-call-list"](body, {})


_CALLS: tuple[tuple[str, str | None, CallReader], ...] = (
    # Hermes, Qwen, Granite 4, GLM, Seed, MiniMax and Nemotron
    (r"<(?:seed:|minimax:)?tool_calls?>|<TOOLCALL>", r"</(?:seed:|minimax:)?tool_calls?>|</TOOLCALL>", _json_or_tags),
    (r"<\|START_ACTION\|>", r"<\|END_ACTION\|>", _json_or_tags),  # Command
    (r"<\|(?:tool_call|function_call|python_tag)\|>", r"<\|/tool_call\|>", _json_or_tags),  # Granite 3, Phi, Llama
    (r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _python),  # LFM2
    (rf"<\|tool_call>call:{_NAME}", r"<tool_call\|>", _gemma),
    (rf"<function={_NAME}>", "</function>", _named),  # Llama 3.1 and Functionary
    (rf'<function name="{_NAME}">', "</function>", _minicpm),
    (r"<\|tools_prefix\|>", r"<\|tools_suffix\|>", _apertus),
    (  # Mistral
        r"\[TOOL_CALLS\]",
        None,
        lambda body, groups: (
            read_json_values(body)
            if body.lstrip().startswith("[")
            else _each(rf"{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\](?P<body>.*?)(?:\[TOOL_CALLS\]|\Z)")(body, groups)
        ),
    ),
    (  # DeepSeek R1 and V3
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        _each(
            rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?{_NAME}(?:<｜tool▁sep｜>|\s*```json)"
            r"(?P<body>.*?)(?:```\s*)?<｜tool▁call▁end｜>"
        ),
    ),
    (r"<｜DSML｜\w+_calls>", r"</｜DSML｜\w+_calls>", _json_or_tags),  # later DeepSeek models
    (  # Kimi K2
        r"<\|tool_calls_section_begin\|>",
        r"<\|tool_calls_section_end\|>",
        _each(
            rf"(?:<\|tool_call_begin\|>\s*)?functions\.{_NAME}:\d+"
            r"<\|tool_call_argument_begin\|>(?P<body>.*?)<\|tool_call_end\|>"
        ),
    ),
    (  # gpt-oss, which names the function before or after the channel
        rf"{_TURN}(?:<\|channel\|>\w+)? to=functions\.{_NAME}.{{0,60}}?<\|message\|>",
        r"<\|(?:call|end)\|>",
        _named,
    ),
)


def bare_json_calls(before: str = "", after: str = "") -> Region:
    """Returns the region of a reply that is nothing but a call in JSON, as Llama 3 writes it, or that in two tags."""
    opening = compile_pattern(rf'{_GAP}{regex.escape(before)}{_GAP}(?P<start>\{{{_GAP}"(?:name|type)")')

    def read(body: str, groups: Groups) -> list[Any]:
        calls = read_json_values(groups["start"] + body.removesuffix(after))
        if not all(isinstance(call, dict) and call.keys() & {"arguments", "parameters", "function"} for call in calls):
            raise ValueError("JSON, but not a call")
        return calls

    return Region("tool_calls", opening, None, read, leading=True)


@cache
def common_layout(with_calls: bool) -> Layout:
    regions = [
        Region(
            "reasoning",
            compile_pattern(f"{_GAP}{regex.escape(opening)}{_GAP}"),
            compile_pattern(f"{_GAP}{regex.escape(closing)}{_GAP}"),
            leading=True,  # later on, the model is only talking about the marker
            closing_text=closing,
        )
        for opening, closing in _REASONING.items()
    ]
    for opening, closing in _ANSWERS.items():
        regions.append(Region("content", compile_pattern(opening), compile_pattern(closing), leading=True))
    if with_calls:
        regions.append(bare_json_calls())
        for start, end, read in _CALLS:
            close = compile_pattern(f"(?P<closed>{end}){_GAP}") if end else None
            regions.append(Region("tool_calls", compile_pattern(f"{_GAP}(?:{start})"), close, read))
    return Layout(tuple(regions))


def written_by_prompt(prompt: str, continued: str) -> str:
    """Returns the end of the prompt that belongs to the reply: an opening of its reasoning, and the continued text."""
    continued = continued.strip()
    head = prompt.rstrip().removesuffix(continued).rstrip()
    return next((opening for opening in _REASONING if head.endswith(opening)), "") + continued
