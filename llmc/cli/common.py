"""Options and output that the sub-commands share."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TextIO, TypeVar

import click

from llmc.errors import InputError

Command = TypeVar("Command", bound=Callable[..., Any])

MAX_PROMPT_BYTES = 16_000_000
SESSION_KEYS = ("target", "device", "offload", "threads", "static", "draft_bundle")

# Text from a model or a bundle could control the terminal, so its control characters are shown as visible symbols.
_CONTROL_PICTURES = {code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"}
_CONTROL_PICTURES |= dict.fromkeys(range(0x7F, 0xA0), 0xFFFD)


@dataclass
class Invocation:
    as_json: bool = False
    debug: bool = False
    printed_json: bool = False  # an error after the result must not print a second object


def option_group(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")

# These become the keywords of `llmc.load`.
session_options = option_group(
    click.option("-t", "--target", metavar="NAME", help="One of the bundle's targets.  [default: its first]"),
    click.option("--device", type=click.Choice(["cpu", "gpu", "npu"], case_sensitive=False), help="[default: cpu]"),
    click.option("--offload", type=click.IntRange(0), metavar="N", help="Put only the first N chunks on the device."),
    click.option("--threads", type=click.IntRange(1), metavar="N", help="CPU threads.  [default: the engine's choice]"),
    click.option("--static", is_flag=True, help="Use the static-shape graphs, even on a CPU."),
)

draft_bundle_option = click.option(
    "--draft-bundle", metavar="DIR", help="A smaller model of the same family, which drafts the replies."
)

# These become the keywords of `Session.generate`.
generation_options = option_group(
    click.option(
        "--max-new-tokens", type=click.IntRange(0), metavar="N", help="[default: the model's limit, or a full KV cache]"
    ),
    click.option("--temperature", type=float, help="0 is greedy. Sampling settings default to the model's own."),
    click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens; 0 is off."),
    click.option("--top-p", type=float, help="Sample from the likeliest tokens that add up to this probability."),
    click.option("--min-p", type=float, help="Leave out tokens under this share of the top probability."),
    click.option("--repetition-penalty", type=float, help="Above 1, discourages tokens already in the text."),
    click.option("--presence-penalty", type=float, help="Taken from the logit of each token already in the reply."),
    click.option("--frequency-penalty", type=float, help="The same, once for each time that the token occurs."),
    click.option("--seed", type=int, help="Makes sampling repeatable."),
    click.option(
        "--stop",
        multiple=True,
        callback=lambda context, parameter, strings: strings or None,
        help="End the reply before this text. May be repeated.",
    ),
    click.option(
        "--draft/--no-draft", default=None, help="Speculative decoding.  [default: when greedy, or with --draft-bundle]"
    ),
    click.option("--adapter", metavar="NAME", help="One of the bundle's LoRA adapters.  [default: the base model]"),
)


def pop_session_options(options: dict[str, Any]) -> dict[str, Any]:
    if options["draft_bundle"] and options["draft"] is False:
        raise InputError("--no-draft would leave --draft-bundle unused. Drop one of them.")
    return {key: options.pop(key) for key in SESSION_KEYS}


def print_json(result: Mapping[str, Any]) -> None:
    """Prints the command's one JSON object. NaN and infinity become null, since JSON has neither."""
    plain = json.loads(json.dumps(result, default=_to_plain), parse_constant=lambda name: None)
    click.echo(json.dumps(plain, indent=2))
    context = click.get_current_context(silent=True)
    if context and (invocation := context.find_object(Invocation)):
        invocation.printed_json = True


def write_text(text: str, stream: TextIO | None = None) -> None:
    """Writes, by default to standard output, and flushes. Control characters are replaced only on a terminal."""
    stream = stream or sys.stdout
    if stream.isatty():
        text = text.replace("\r\n", "\n").translate(_CONTROL_PICTURES)
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "replace").decode(encoding))
    stream.flush()


def _to_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
