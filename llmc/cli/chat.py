"""`llmc chat`"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

import llmc
from llmc.cli.common import (
    MAX_PROMPT_BYTES,
    draft_bundle_option,
    generation_options,
    json_option,
    pop_session_options,
    print_json,
    session_options,
)
from llmc.cli.prompt_cache import prompt_cache_option, use_prompt_cache
from llmc.cli.replies import describe_stats, show_reply
from llmc.cli.reply_options import reply_options, settle_reply_options
from llmc.errors import InputError
from llmc.units import format_size

if TYPE_CHECKING:
    from llmc.runtime.chat import Chat
    from llmc.runtime.generation import Generation

HELP = """\
/clear         forget the conversation, and keep the system prompt
/system TEXT   set the system prompt; with no text, remove it
/tool TEXT     give the result of a tool call; one line for each call
/stats         speed figures for the last reply
/exit          leave, as Ctrl-D does
Ctrl-C stops a reply. End a line with a backslash to continue it."""

_LINE_COST = 16  # added per continued line, so that a stream of empty ones also reaches the limit soon


@click.command("chat")
@click.argument("bundle")
@click.option("--system", metavar="TEXT", help="The system prompt, which is kept when old turns are dropped.")
@generation_options
@reply_options
@session_options
@draft_bundle_option
@prompt_cache_option
@click.option("--stats", is_flag=True, help="Print speed figures after each reply.")
@json_option
def command(
    bundle: str, system: str | None, stats: bool, prompt_cache: str | None, as_json: bool, **options: Any
) -> None:
    """Talk to the model in BUNDLE. Each line of standard input is one message; /help lists the commands."""
    from llmc.runtime.chat import Chat

    settle_reply_options(options, as_json)
    session = llmc.load(bundle, **pop_session_options(options))
    use_prompt_cache(session, prompt_cache, system, options)
    chat = Chat(session, system)
    # Reject a bad setting now, rather than after each message.
    session.generate([{"role": "user", "content": "?"}], **options).close()
    interactive = sys.stdin.isatty()
    if interactive:
        click.echo("Type a message, or /help. Ctrl-C stops a reply and Ctrl-D leaves.", err=True)
    replies: list[dict[str, Any]] = []
    reply: Generation | None = None
    results: list[str] = []
    for line in _read_messages(interactive):
        if line.strip() in ("/exit", "/quit"):
            break
        if _obey(line.strip(), chat, reply):
            continue
        try:
            if line.split(maxsplit=1)[0] != "/tool":
                results, reply = [], chat.send(line, **options)
            elif not chat.open_calls:
                raise InputError("The last reply called no tool, so /tool has nothing to answer. Type a message.")
            elif len(results := [*results, line.strip().removeprefix("/tool").strip()]) < len(chat.open_calls):
                continue
            else:
                given, results = results, []
                reply = chat.send_results(given, **options | {"tool_choice": None})
            replies.append(show_reply(reply, session.context, options, stream=not as_json, stats=stats))
        except (KeyboardInterrupt, InputError) as error:
            if not interactive:
                raise
            click.echo(f"Error: {error}" if isinstance(error, InputError) else "Stopped.", err=True)
    if as_json:
        print_json({"messages": chat.messages, "replies": replies})


def _obey(line: str, chat: Chat, last_reply: Generation | None) -> bool:
    """Runs `line` if it is a slash command, and returns whether it was. Any other line, even a path, is a message."""
    name, _, argument = line.partition(" ")
    if line == "/help":
        answer = HELP
    elif line == "/stats":
        answer = describe_stats(last_reply.stats) if last_reply else "There is no reply yet."
    elif line == "/clear":
        chat.clear()
        answer = "The conversation is forgotten."
    elif name == "/system":
        chat.system = argument.strip() or None
        answer = "The system prompt is set." if chat.system else "The system prompt is removed."
    else:
        return False
    click.echo(answer, err=True)
    return True


def _read_messages(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing and history)
    lines: list[str] = []
    length = 0
    while True:
        length = length + len(lines[-1]) + _LINE_COST if lines else 0
        try:
            line = _read_line(("... " if lines else ">>> ") if interactive else "", MAX_PROMPT_BYTES - length)
        except EOFError:
            if interactive:
                click.echo(err=True)
            elif "".join(lines).strip():
                yield "\n".join(lines)
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            click.echo("\nCtrl-D or /exit leaves.", err=True)
            lines = []
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            message, lines = "\n".join(lines), []
            if message.strip():
                yield message


def _read_line(prompt: str, limit: int) -> str:
    """Returns one line: typed at `prompt`, or piped if `prompt` is empty. A piped line over `limit` is an error."""
    try:
        line = _read_typed(prompt) if prompt else sys.stdin.readline(max(limit, 0) + 1)
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not {error.encoding} text. Convert it to that encoding.") from error
    if not prompt and not line:
        raise EOFError
    if not prompt and len(line) > limit:
        raise InputError(
            f"A message on standard input is over the limit of {format_size(MAX_PROMPT_BYTES)}. Shorten it."
        )
    return line.removeprefix("\ufeff").removesuffix("\n").removesuffix("\r")


def _read_typed(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    click.echo(prompt, nl=False, err=True)  # keep standard output for the replies
    return input()
