"""The flags of `run` and `chat` that shape a reply, and the files that they name."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import click

from llmc.cli.common import MAX_PROMPT_BYTES, option_group
from llmc.errors import InputError
from llmc.inputs.json_text import parse_json
from llmc.inputs.textfile import read_text

CHAT_FLAGS = {
    "tools": "--tools",
    "tool_choice": "--tool-choice",
    "documents": "--documents",
    "template_args": "--template-arg",
    "template": "--template",
}


def read_json(given: str) -> Any:
    """Returns the JSON in a file, or in the argument itself if it starts as JSON does."""
    if given.lstrip().startswith(("{", "[")):
        return parse_json(given, "The JSON on the command line")
    return parse_json(read_text(given, MAX_PROMPT_BYTES), given)


def read_objects(given: str, key: str) -> list[dict[str, Any]]:
    """Returns a list of objects, which may also be given as one object, or under `key` as in a request."""
    data = read_json(given)
    if isinstance(data, dict):
        data = data.get(key, [data])
    if not isinstance(data, list) or not data or not all(isinstance(item, dict) for item in data):
        raise InputError(f"{given:.80} must hold the {key} as a list of JSON objects, with at least one.")
    return data


def _tools(given: str) -> list[dict[str, Any]]:
    tools = []
    for number, tool in enumerate(read_objects(given, "tools"), 1):
        function = tool.get("function", {key: value for key, value in tool.items() if key != "type"})
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f'{given:.80}: tool {number} has no name. Give {{"name": ..., "parameters": {{...}}}}.')
        # MCP and Anthropic's API have their own names for the parameters.
        names = {"inputSchema": "parameters", "input_schema": "parameters"}
        tools.append({"type": "function", "function": {names.get(key, key): value for key, value in function.items()}})
    return tools


def _schema(given: str) -> Any:
    schema = read_json(given)
    if not isinstance(schema, dict):
        raise InputError(f'{given:.80} must hold a JSON schema, such as {{"type": "object", "properties": {{...}}}}.')
    for wrapper in ("json_schema", "schema"):  # as in OpenAI's response_format
        if isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    return schema


def _template_args(pairs: Sequence[str]) -> dict[str, Any]:
    variables = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not name.isidentifier():
            raise InputError(f"--template-arg takes NAME=VALUE, such as enable_thinking=false, not {pair!r:.80}.")
        try:
            # As text, Python's `False` would count as true.
            variables[name] = json.loads(text.lower() if text.lower() in ("true", "false") else text)
        except (ValueError, RecursionError):
            variables[name] = text
    return variables


def _logit_bias(pairs: Sequence[str]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, _, bias in (pair.partition("=") for pair in pairs)}
    except ValueError:
        raise InputError("--logit-bias takes a token's id and a number, such as 42=-100.") from None


def _through(read: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda context, parameter, given: None if given in (None, ()) else read(given)


# These become keywords of `Session.generate`.
reply_options = option_group(
    click.option("--tools", metavar="FILE", callback=_through(_tools), help="JSON: the functions the model may call."),
    click.option("--tool-choice", metavar="NAME", help="auto, none, required, or the tool to call.  [default: auto]"),
    click.option(
        "--documents",
        metavar="FILE",
        callback=_through(lambda given: read_objects(given, "documents")),
        help="JSON: documents for the chat template.",
    ),
    click.option(
        "--template-arg",
        "template_args",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_through(_template_args),
        help="A variable of the chat template, such as enable_thinking=false. May be repeated.",
    ),
    click.option("--template", metavar="NAME", help="One of the model's other chat templates."),
    click.option(
        "--json-schema", metavar="FILE", callback=_through(_schema), help="A schema that the answer must fit."
    ),
    click.option(
        "--grammar",
        metavar="FILE",
        callback=_through(lambda path: read_text(path, MAX_PROMPT_BYTES)),
        help="A grammar in Lark or GBNF that the answer must fit.",
    ),
    click.option(
        "--logit-bias",
        multiple=True,
        metavar="ID=BIAS",
        callback=_through(_logit_bias),
        help="Add to a token's logit. May be repeated.",
    ),
    click.option(
        "--logprobs", type=click.IntRange(0), metavar="N", help="With --json, each token's score and N alternatives."
    ),
    click.option("--special-tokens", is_flag=True, help="Print the reply whole, with its special tokens."),
)


def settle_reply_options(options: dict[str, Any], as_json: bool) -> None:
    if options["logprobs"] is not None and not as_json:
        raise InputError("--logprobs adds to the JSON result. Give --json too.")
    options["describe_tools"] = options["tools"] is not None
