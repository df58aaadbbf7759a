"""`llmc run`"""

from __future__ import annotations

import sys
from typing import Any

import click

import llmc
from llmc.cli.common import (
    MAX_PROMPT_BYTES,
    generation_options,
    json_option,
    pop_session_options,
    print_json,
    session_options,
)
from llmc.cli.prompt_cache import prompt_cache_option, use_prompt_cache
from llmc.cli.replies import show_reply
from llmc.errors import InputError
from llmc.inputs.textfile import read_stream, read_text


@click.command("run")
@click.argument("bundle")
@click.argument("prompt", required=False)
@click.option("--prompt-file", metavar="FILE", help="Read the prompt from a file, or from standard input with -.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@click.option("--system", metavar="TEXT", help="A system prompt for the chat template.")
@generation_options
@session_options
@prompt_cache_option
@click.option("--stats", is_flag=True, help="Print speed figures on standard error.")
@json_option
def command(
    bundle: str,
    prompt: str | None,
    prompt_file: str | None,
    raw: bool,
    system: str | None,
    stats: bool,
    prompt_cache: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer PROMPT with the model in BUNDLE. The prompt may also be piped in."""
    text = _read_prompt(prompt, prompt_file)
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw turns off. Drop one of them.")
    session = llmc.load(bundle, **pop_session_options(options))
    use_prompt_cache(session, prompt_cache, system)
    messages = [] if system is None else [{"role": "system", "content": system}]
    as_chat = messages or (not raw and session.tokenizer is not None and session.tokenizer.has_chat_template)
    reply = session.generate([*messages, {"role": "user", "content": text}] if as_chat else text, **options)
    result = show_reply(reply, session.context, options["max_new_tokens"], stream=not as_json, stats=stats)
    if as_json:
        print_json(result | {"target": session.target, "device": session.device})


def _read_prompt(prompt: str | None, prompt_file: str | None) -> str:
    if prompt is not None and prompt_file is not None:
        raise InputError("The prompt is given twice. Give either PROMPT or --prompt-file.")
    if prompt_file == "-" or (prompt is None and prompt_file is None and not sys.stdin.isatty()):
        prompt = read_stream(sys.stdin.buffer, "standard input", MAX_PROMPT_BYTES)
    elif prompt_file is not None:
        prompt = read_text(prompt_file, MAX_PROMPT_BYTES)
    if not prompt:
        raise InputError('The prompt is empty. Give one: llmc run BUNDLE "Hello", or use --prompt-file.')
    return prompt
