"""Renders chat templates as transformers does, in Jinja's sandbox.

Run as a script, it reads pickled requests, and answers each with a line `OUTCOME BYTES` and that much UTF-8. It imports
nothing of llmc's, so that it starts quickly.
"""

from __future__ import annotations

import faulthandler
import json
import mmap
import os
import pickle
import sys
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

MAX_CHARACTERS = 2**26
MAX_POWER_BITS = 4096
MAX_ERROR_CHARACTERS = 500


def answer(source: str, variables: dict[str, Any]) -> tuple[str, str]:
    """Returns `("text", the rendering)`, or a failure and its cause: `invalid`, `overstepped` or `failed`."""
    try:
        template = _compile(source)
    except (TemplateError, RecursionError, SyntaxError, ValueError) as error:
        return "invalid", str(error)[:MAX_ERROR_CHARACTERS]
    parts, length = [], 0
    try:
        for part in template.generate(variables):
            parts.append(part)
            length += len(part)
            if length > MAX_CHARACTERS:
                return "overstepped", f"it wrote more than {MAX_CHARACTERS:,} characters"
    except MemoryError:
        raise
    except Exception as error:  # a template can raise whatever Python can
        return "failed", str(error)[:MAX_ERROR_CHARACTERS]
    return "text", "".join(parts)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Refuses the two operators that build a huge value in one step, before they take the time or the memory."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, count in ((left, right), (right, left)):
            if isinstance(value, str | list | tuple) and isinstance(count, int) and len(value) * count > MAX_CHARACTERS:
                raise SecurityError("it builds too large a value")
        whole_power = operator == "**" and isinstance(left, int) and isinstance(right, int)
        if whole_power and left.bit_length() * right > MAX_POWER_BITS:
            raise SecurityError("it builds too large a number")
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    return sandbox.from_string(source)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys, unlike the text that models are trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def limit_memory(allowance: int) -> None:
    """Lets this process's address space grow by at most `allowance` bytes. Only Linux enforces such a limit."""
    sizes = Path("/proc/self/statm")
    if sys.platform != "win32" and sizes.is_file():
        import resource

        limit = int(sizes.read_text().split()[0]) * mmap.PAGESIZE + allowance
        inherited = resource.getrlimit(resource.RLIMIT_AS)[0]
        if inherited == resource.RLIM_INFINITY or limit < inherited:
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _reply(outcome: str, text: str) -> None:
    data = text.encode("utf-8", "surrogatepass")
    sys.stdout.buffer.writelines([f"{outcome} {len(data)}\n".encode(), data])
    sys.stdout.buffer.flush()


def _serve(memory: int) -> None:
    # Build the out-of-memory reply in advance, since there may be no memory for it later.
    cause = f"it needed more than {memory >> 20} MiB of memory"
    out_of_memory = f"overstepped {len(cause)}\n{cause}".encode()
    limit_memory(memory)
    _reply("ready", "")
    try:
        while True:
            seconds, source, variables = pickle.load(sys.stdin.buffer)
            # This watchdog runs without the GIL, so it also ends a long call into C, and works in an orphaned process.
            faulthandler.dump_traceback_later(seconds, exit=True)
            _reply(*answer(source, variables))
            faulthandler.cancel_dump_traceback_later()
    except EOFError:
        return
    except MemoryError:
        os.write(sys.stdout.fileno(), out_of_memory)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
