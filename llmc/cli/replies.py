"""How `run` and `chat` show a reply."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from llmc.cli.common import write_text

if TYPE_CHECKING:
    from llmc.runtime.generation import Generation, Stats
    from llmc.runtime.text.pieces import Piece

log = logging.getLogger("llmc")


def show_reply(
    reply: Generation, context: int, options: Mapping[str, Any], *, stream: bool, stats: bool
) -> dict[str, Any]:
    """Reads a reply to its end, and returns its JSON form. `options` are the keywords that it was generated with."""
    pieces, printer = [], _Printer(whole=options["special_tokens"])
    try:
        for piece in reply:
            pieces.append(piece)
            if stream:
                printer.show(piece)
    finally:
        if stream and (pieces or reply.stop_reason):
            printer.finish()
    if reply.stop_reason == "context":
        log.warning(
            "The reply ended because the cache of %d tokens is full. Export with a larger one (--shapes) for more.",
            context,
        )
    if reply.stop_reason == "length" and options["max_new_tokens"] is None:
        log.warning(
            "The reply reached the length limit of the model's generation config. Give --max-new-tokens for more."
        )
    if stats:
        click.echo(describe_stats(reply.stats), err=True)
    speeds = {
        "prefill_tokens_per_second": reply.stats.prefill_tokens_per_second,
        "decode_tokens_per_second": reply.stats.decode_tokens_per_second,
    }
    result: dict[str, Any] = {"text": reply.text, "message": reply.message, "ids": [piece.id for piece in pieces]}
    if options["logprobs"] is not None:
        result["logprobs"] = [{"logprob": piece.logprob, "top_logprobs": piece.top_logprobs} for piece in pieces]
    return result | {"stop_reason": reply.stop_reason, "stats": asdict(reply.stats) | speeds}


class _Printer:
    """Sends reasoning to standard error, and the answer and a line of JSON for each tool call to standard output."""

    def __init__(self, whole: bool) -> None:
        self._whole = whole
        self._in_reasoning = False
        self._last = ""  # written to standard output
        self._calls: list[str] = []

    def show(self, piece: Piece) -> None:
        if self._whole:
            self._write(piece.text)
            return
        if piece.reasoning:
            write_text(piece.reasoning, sys.stderr)
            self._in_reasoning = True
        self._write(piece.content)
        self._calls += [json.dumps(call["function"], ensure_ascii=False) for call in piece.tool_calls]

    def finish(self) -> None:
        for call in self._calls:
            self._write("\n" * (self._last[-1:] not in "\n") + call)
        self._write("\n")

    def _write(self, text: str) -> None:
        if text:
            if self._in_reasoning:
                write_text("\n\n", sys.stderr)
            write_text(text)
            self._in_reasoning, self._last = False, text


def describe_stats(stats: Stats) -> str:
    drafts = f" ({stats.accepted_tokens} of {stats.drafted_tokens} drafted kept)" if stats.drafted_tokens else ""
    return (
        f"prompt: {stats.prompt_tokens} tokens ({stats.reused_tokens} reused), "
        f"{stats.prefill_tokens_per_second:,.1f} tokens/s; first token: {stats.prefill_seconds * 1000:,.0f} ms; "
        f"reply: {stats.new_tokens} tokens{drafts}, {stats.decode_tokens_per_second:,.1f} tokens/s"
    )
