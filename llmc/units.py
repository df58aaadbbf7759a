"""Parses and formats sizes and durations."""

import re

from llmc.errors import InputError

KIB, MIB, GIB = 2**10, 2**20, 2**30

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(text: str) -> int:
    """Returns the number of bytes in `92MB`, `2 GiB`, `1.5g` or `4096`. MB is 10^6 and MiB is 2^20."""
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise InputError(f"{text!r} is not a size. Write a number and a unit, such as 92MB or 2GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""])


def format_size(size: float) -> str:
    """Formats a file size in decimal units."""
    if size >= 1e9:
        return f"{size / 1e9:.2f} GB"
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def format_memory(size: float) -> str:
    return f"{size / MIB:,.0f} MiB"


def format_run_memory(total: int, state: int | None) -> str:
    """Returns a sentence that gives the memory needed to run, and the state's part of it if that is known."""
    share = "" if state is None else f", of which the state takes {format_memory(state)} when the KV cache is full"
    return f"Running takes about {format_memory(total)}{share}"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
