"""The `llmc` command: finds sub-commands as they are used, and turns errors into messages and exit codes."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import takewhile
from typing import Any, NoReturn

import click

from llmc.cli.common import Invocation, print_json
from llmc.errors import Error, InputError
from llmc.version import __version__

# The summaries live here, so that `llmc --help` imports no sub-command.
COMMANDS = {
    "export": "Compile a model into a bundle.",
    "pack": "Copy the part of a bundle that one device needs.",
    "run": "Answer one prompt.",
    "chat": "Hold a conversation.",
    "serve": "Serve a bundle over OpenAI's HTTP API.",
    "verify": "Compare a bundle with its source model, or run its self-test.",
    "inspect": "Show what a bundle holds.",
    "bench": "Measure a bundle's speed and memory.",
    "recipes": "List the shipped recipes.",
    "passes": "List the compiler's passes.",
    "cache": "Show or clear the cache of resumable work.",
}

EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141

log = logging.getLogger("llmc")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _with_debug(import_module(f"llmc.cli.{cmd_name}").command) if cmd_name in COMMANDS else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from difflib import get_close_matches

            nearest = get_close_matches(args[0], COMMANDS, n=1)
            remedy = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(COMMANDS)}."
            ctx.fail(f"No such command {args[0]!r}. {remedy}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def main(self, args: Sequence[str] | None = None, **extra: Any) -> NoReturn:  # type: ignore[override]
        arguments = list(sys.argv[1:] if args is None else args)
        # Look for these two flags before parsing, because they also apply to the parser's own errors.
        flags = set(takewhile(lambda argument: argument != "--", arguments))
        invocation = Invocation(as_json="--json" in flags, debug="--debug" in flags)
        with _logging_to_stderr(invocation.debug):
            try:
                status = super().main(arguments, **extra, standalone_mode=False, obj=invocation)
            except (Exception, KeyboardInterrupt) as error:
                status = _report(error, invocation)
        sys.exit(status if isinstance(status, int) else 0)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except BrokenPipeError as error:
            if not _stdout_is_closed():
                raise Error(f"A process that llmc started has gone away: {error}. Run the command again.") from error
            # The reader closed the pipe, as `head` does. Redirect stdout, so that Python's flush on exit succeeds.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return EXIT_BROKEN_PIPE
        return result


def _stdout_is_closed() -> bool:
    import select

    if not hasattr(select, "poll"):
        return True
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))


def _with_debug(command: click.Command) -> click.Command:
    if not any("--debug" in parameter.opts for parameter in command.params):
        command.params.append(click.Option(["--debug"], is_flag=True, expose_value=False, help="Show tracebacks."))
    for child in getattr(command, "commands", {}).values():
        _with_debug(child)
    return command


def _report(error: BaseException, invocation: Invocation) -> int:
    """Tells the user what went wrong, and returns the exit code."""
    if invocation.debug:
        traceback.print_exception(error)
    message, status = _explain(error)
    if isinstance(error, click.ClickException):
        error.show()
    else:
        click.echo(message if status == EXIT_INTERRUPTED else f"Error: {message}", err=True)
    if invocation.as_json and not invocation.printed_json:
        print_json({"error": message, "exit_code": status})
    return status


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, click.ClickException):
        return error.format_message(), error.exit_code
    if isinstance(error, click.Abort | KeyboardInterrupt):
        return "Interrupted.", EXIT_INTERRUPTED
    if isinstance(error, Error):
        return str(error), error.exit_code
    if isinstance(error, ModuleNotFoundError) and error.name and error.name.partition(".")[0] != "llmc":
        return (
            f"This command needs the Python package {error.name.partition('.')[0]}, which is not installed. "
            "A runtime-only install can run, chat, inspect, bench, pack and verify --self-test. "
            "For the rest, run `pip install .` in llmc's source folder."
        ), InputError.exit_code
    if isinstance(error, MemoryError):
        return "The machine ran out of memory. Close other programs, or use a smaller model or cache.", Error.exit_code
    return f"{type(error).__name__}: {error}. Run again with --debug to see where.", Error.exit_code


class _StderrHandler(logging.Handler):
    """Logs to the current `sys.stderr`, looked up at each message because a progress bar may have wrapped it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


@contextmanager
def _logging_to_stderr(debug: bool) -> Iterator[None]:
    handler, level, propagate = _StderrHandler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    log.propagate = False  # some vendors' packages add a root handler, which would print each message again
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@click.group("llmc", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="llmc %(version)s")
@click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks.")
def main() -> None:
    """Compile a language model ahead of time, and run it."""
