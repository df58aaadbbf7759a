"""`llmc run`"""

from __future__ import annotations

import sys
from typing import Any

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
from llmc.cli.replies import show_reply
from llmc.cli.reply_options import CHAT_FLAGS, read_objects, reply_options, settle_reply_options
from llmc.errors import InputError
from llmc.inputs.textfile import read_stream, read_text


@click.command("run")
@click.argument("bundle")
@click.argument("prompt", required=False)
@click.option("--prompt-file", metavar="FILE", help="Read the prompt from a file, or from standard input with -.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@click.option("--system", metavar="TEXT", help="A system prompt for the chat template.")
@click.option("--messages", metavar="FILE", help="JSON: the conversation so far. PROMPT, if given, follows it.")
@click.option("--continue-final-message", is_flag=True, help="Continue the last of --messages, and start no new one.")
@generation_options
@reply_options
@session_options
@draft_bundle_option
@prompt_cache_option
@click.option("--stats", is_flag=True, help="Print speed figures on standard error.")
@json_option
def command(
    bundle: str,
    prompt: str | None,
    prompt_file: str | None,
    raw: bool,
    system: str | None,
    messages: str | None,
    stats: bool,
    prompt_cache: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer PROMPT with the model in BUNDLE. The prompt may also be piped in."""
    settle_reply_options(options, as_json)
    if options["continue_final_message"] and (messages is None or prompt is not None or prompt_file is not None):
        raise InputError("--continue-final-message continues the last of --messages. Give those, and no prompt.")
    chat_flags = {"--system": system, "--messages": messages} | {flag: options[key] for key, flag in CHAT_FLAGS.items()}
    needs_template = [flag for flag, value in chat_flags.items() if value is not None]
    if raw and needs_template:
        raise InputError(f"{needs_template[0]} needs the chat template, which --raw turns off. Drop one of them.")
    chat = [] if system is None else [{"role": "system", "content": system}]
    chat += [] if messages is None else read_objects(messages, "messages")
    if messages is None or prompt is not None or prompt_file is not None:
        chat.append({"role": "user", "content": _read_prompt(prompt, prompt_file)})
    elif _awaits_user(chat) and not options["continue_final_message"] and (piped := _piped()):
        chat.append({"role": "user", "content": piped})
    session = llmc.load(bundle, **pop_session_options(options))
    use_prompt_cache(session, prompt_cache, system, options)
    as_chat = needs_template or (not raw and session.tokenizer is not None and session.tokenizer.has_chat_template)
    reply = session.generate(chat if as_chat else chat[0]["content"], **options)
    if prompt_cache and options["max_new_tokens"] == 0:  # a reply of no tokens computes nothing to save
        session.prefill(reply.prompt_ids, options["adapter"])
    result = show_reply(reply, session.context, options, stream=not as_json, stats=stats)
    if as_json:
        print_json(result | {"target": session.target, "device": session.device})


def _awaits_user(chat: list[Any]) -> bool:
    return not chat or chat[-1].get("role") in ("system", "assistant")


def _piped() -> str:
    return "" if sys.stdin.isatty() else read_stream(sys.stdin.buffer, "standard input", MAX_PROMPT_BYTES)


def _read_prompt(prompt: str | None, prompt_file: str | None) -> str:
    if prompt is not None and prompt_file is not None:
        raise InputError("The prompt is given twice. Give either PROMPT or --prompt-file.")
    if prompt_file == "-":
        prompt = read_stream(sys.stdin.buffer, "standard input", MAX_PROMPT_BYTES)
    elif prompt_file is not None:
        prompt = read_text(prompt_file, MAX_PROMPT_BYTES)
    elif prompt is None:
        prompt = _piped()
    if not prompt:
        raise InputError('The prompt is empty. Give one: llmc run BUNDLE "Hello", or use --prompt-file.')
    return prompt
