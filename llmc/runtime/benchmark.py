"""Measures a session's speed, and this process's memory."""

from __future__ import annotations

import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llmc.errors import InputError
from llmc.runtime.session import Session

PROMPT_TOKENS = 256
NEW_TOKENS = 64


@dataclass(frozen=True)
class Timing:
    first_token_seconds: float
    prefill_tokens_per_second: float
    decode_tokens_per_second: float


def choose_lengths(context: int, prompt_tokens: int | None, new_tokens: int | None) -> tuple[int, int]:
    """Returns the prompt and reply lengths. One that is not given takes its default, reduced to fit the KV cache."""
    if new_tokens is None:
        new_tokens = max(min(NEW_TOKENS, context - prompt_tokens if prompt_tokens else context // 4), 2)
    if prompt_tokens is None:
        prompt_tokens = max(min(PROMPT_TOKENS, context - new_tokens), 1)
    if prompt_tokens + new_tokens > context:
        raise InputError(
            f"{prompt_tokens} prompt tokens and {new_tokens} new ones do not fit this bundle's cache of {context}. "
            "Lower --prompt-tokens or --new-tokens."
        )
    return prompt_tokens, new_tokens


def time_generation(session: Session, prompt_tokens: int, new_tokens: int, seed: int) -> Timing:
    """Times one greedy reply to a random prompt, from an empty KV cache and without speculative decoding."""
    prompt = np.random.default_rng(seed).integers(session.vocab_size, size=prompt_tokens).tolist()
    session.reset()
    began = time.perf_counter()
    reply = session.generate(prompt, new_tokens, temperature=0, repetition_penalty=1, stop=[], stop_ids=[], draft=False)
    for _ in reply:
        pass
    first = reply.stats.prefill_seconds
    return Timing(first, prompt_tokens / first, (new_tokens - 1) / (time.perf_counter() - began - first))


def peak_memory() -> int | None:
    """Returns this process's peak resident bytes, including mapped pages, or None if the system does not say."""
    status = Path("/proc/self/status")
    # On Linux, getrusage would count the memory of whichever process started this one.
    if status.is_file() and (match := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(match[1]) * 1024
    if sys.platform == "win32":
        try:
            import psutil
        except ImportError:
            return None
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
