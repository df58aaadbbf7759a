"""How `run` and `chat` show a reply."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from llmc.cli.common import write_text

if TYPE_CHECKING:
    from llmc.runtime.generation import Generation, Stats

log = logging.getLogger("llmc")


def show_reply(reply: Generation, context: int, limit: int | None, *, stream: bool, stats: bool) -> dict[str, Any]:
    """Reads a reply to its end, and returns its JSON form. `limit` is the user's `--max-new-tokens`."""
    ids = []
    try:
        for piece in reply:
            ids.append(piece.id)
            if stream:
                write_text(piece.text)
    finally:
        if stream and (ids or reply.stop_reason):
            write_text("\n")
    if reply.stop_reason == "context":
        log.warning(
            "The reply ended because the cache of %d tokens is full. Export with a larger one (--shapes) for more.",
            context,
        )
    if reply.stop_reason == "length" and limit is None:
        log.warning(
            "The reply reached the length limit of the model's generation config. Give --max-new-tokens for more."
        )
    if stats:
        click.echo(describe_stats(reply.stats), err=True)
    speeds = {
        "prefill_tokens_per_second": reply.stats.prefill_tokens_per_second,
        "decode_tokens_per_second": reply.stats.decode_tokens_per_second,
    }
    return {"text": reply.text, "ids": ids, "stop_reason": reply.stop_reason, "stats": asdict(reply.stats) | speeds}


def describe_stats(stats: Stats) -> str:
    drafts = f" ({stats.accepted_tokens} of {stats.drafted_tokens} drafted kept)" if stats.drafted_tokens else ""
    return (
        f"prompt: {stats.prompt_tokens} tokens ({stats.reused_tokens} reused), "
        f"{stats.prefill_tokens_per_second:,.1f} tokens/s; first token: {stats.prefill_seconds * 1000:,.0f} ms; "
        f"reply: {stats.new_tokens} tokens{drafts}, {stats.decode_tokens_per_second:,.1f} tokens/s"
    )
