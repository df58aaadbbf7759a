"""`llmc bench`"""

from __future__ import annotations

import logging
import time
from dataclasses import asdict
from statistics import median
from typing import Any

import click

from llmc.cli.common import json_option, print_json, session_options
from llmc.units import format_memory

log = logging.getLogger("llmc")


@click.command("bench")
@click.argument("bundle")
@click.option("--prompt-tokens", type=click.IntRange(1), metavar="N", help="[default: 256, or what the cache holds]")
@click.option("--new-tokens", type=click.IntRange(2), metavar="N", help="[default: 64, or a quarter of a small cache]")
@click.option("--runs", type=click.IntRange(1), metavar="N", default=5, show_default=True, help="Runs after a warm-up.")
@session_options
@json_option
def command(
    bundle: str, prompt_tokens: int | None, new_tokens: int | None, runs: int, as_json: bool, **options: Any
) -> None:
    """Measure BUNDLE's load time, prefill speed, time to first token, decode speed and memory.

    Each run is a greedy reply to a new random prompt, without speculative decoding. The figures are medians.
    """
    from llmc.runtime.benchmark import choose_lengths, peak_memory, time_generation
    from llmc.runtime.bundle import Bundle

    opened = Bundle.open(bundle)
    prompt_tokens, new_tokens = choose_lengths(opened.manifest.context, prompt_tokens, new_tokens)
    began = time.perf_counter()
    session = opened.load(**options)
    opening_seconds = time.perf_counter() - began - session.decoder.load_seconds
    timings = []
    for run in range(runs + 1):
        log.info(f"Run {run} of {runs}" if run else "Warming up")
        timings.append(asdict(time_generation(session, prompt_tokens, new_tokens, seed=run)))
    del timings[0]
    result = {
        "target": session.target,
        "device": session.device,
        "static": session.static,
        "threads": options["threads"],
        "prompt_tokens": prompt_tokens,
        "new_tokens": new_tokens,
        "load_seconds": opening_seconds + session.decoder.load_seconds,  # static graphs load during the warm-up
        **{figure: median(timing[figure] for timing in timings) for figure in timings[0]},
        "peak_memory_bytes": peak_memory(),
        "runs": timings,
    }
    if as_json:
        print_json(result)
    else:
        click.echo(_describe(result))


def _describe(result: dict[str, Any]) -> str:
    def with_spread(figure: str, unit: str, scale: float = 1) -> str:
        values = [run[figure] * scale for run in result["runs"]]
        return f"{median(values):,.1f} {unit} ({min(values):,.1f} to {max(values):,.1f})"

    graphs = "static graphs" if result["static"] else "dynamic token count"
    rows = {
        "Target": f"{result['target']} on the {result['device']}, {graphs}, threads: {result['threads'] or 'default'}",
        "Work": f"{result['prompt_tokens']} prompt tokens, {result['new_tokens']} new; runs: {len(result['runs'])}",
        "Load": f"{result['load_seconds']:.2f} s",
        "Prefill": with_spread("prefill_tokens_per_second", "tokens/s"),
        "First token": with_spread("first_token_seconds", "ms", 1000),
        "Decode": with_spread("decode_tokens_per_second", "tokens/s"),
        "Peak memory": format_memory(result["peak_memory_bytes"]) if result["peak_memory_bytes"] else "not known",
    }
    return "\n".join(f"{label:<13}{value}" for label, value in rows.items())
