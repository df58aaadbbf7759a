"""Biases and bans. Those of a generation config have the meaning and order that transformers gives them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any

import numpy as np

# Changes a row of logits in place, given all tokens so far. It is stateless, so a rejected draft has no effect on it.
Processor = Callable[[np.ndarray, Sequence[int]], None]

_LARGEST = 1e15  # keeps a score finite, and its square too


def bias_processors(config: Mapping[str, Any], prompt: Sequence[int]) -> Iterator[Processor]:
    """Yields the processors that come before the repetition penalty."""
    if "sequence_bias" in config:
        yield _SequenceBias(config["sequence_bias"])
    if "encoder_repetition_penalty" in config:  # transformers takes a decoder's prompt for the encoder's input
        yield lambda logits, _: penalize(logits, prompt, 1 / config["encoder_repetition_penalty"])


def caller_processors(
    logit_bias: Mapping[int, float], presence_penalty: float, frequency_penalty: float, start: int
) -> Iterator[Processor]:
    """Yields the biases that OpenAI's API defines. The penalties count only the reply, which begins at `start`."""
    if logit_bias:
        yield _SequenceBias(([token], bias) for token, bias in logit_bias.items())

    def discourage(logits: np.ndarray, history: Sequence[int]) -> None:
        tokens, counts = np.unique(np.array(history[start:], np.int64), return_counts=True)
        logits[tokens] -= presence_penalty + frequency_penalty * counts

    if presence_penalty or frequency_penalty:
        yield discourage


def ban_processors(
    config: Mapping[str, Any], prompt: Sequence[int], stop_ids: Set[int], max_new_tokens: int | None
) -> Iterator[Processor]:
    """Yields the processors that come after the repetition penalty."""
    start = len(prompt)
    if size := config.get("no_repeat_ngram_size"):
        yield lambda logits, history: _ban_ngrams(logits, history, history, size)
    if prompt_size := config.get("encoder_no_repeat_ngram_size"):
        yield lambda logits, history: _ban_ngrams(logits, history, prompt, prompt_size)
    if words := config.get("bad_words_ids"):
        yield _SequenceBias((word, -np.inf) for word in words if len(word) > 1 or word[0] not in stop_ids)
    shortest = start + config["min_new_tokens"] if "min_new_tokens" in config else config.get("min_length", 0)
    if shortest > start:
        yield _at_lengths(range(shortest), partial(_ban, tokens=stop_ids))
    if "forced_bos_token_id" in config:
        yield _at_lengths([1], partial(_force, tokens=[config["forced_bos_token_id"]]))
    if "forced_eos_token_id" in config and max_new_tokens is not None:
        yield _at_lengths([start + max_new_tokens - 1], partial(_force, tokens=np.ravel(config["forced_eos_token_id"])))
    if decay := config.get("exponential_decay_length_penalty"):
        yield lambda logits, history: _favour(logits, stop_ids, decay[1], len(history) - start - decay[0])
    if suppressed := config.get("suppress_tokens"):
        yield lambda logits, _: _ban(logits, suppressed)
    if "begin_suppress_tokens" in config:
        first = start + (start == 1 and "forced_bos_token_id" in config)
        yield _at_lengths([first], partial(_ban, tokens=config["begin_suppress_tokens"]))


def penalize(logits: np.ndarray, tokens: Iterable[int], penalty: float) -> None:
    """Divides these tokens' positive scores by `penalty`, and multiplies their negative ones by it."""
    rows = _finite_rows(logits, tokens)
    scores = logits[rows].astype(np.float64)
    logits[rows] = np.clip(np.where(scores < 0, scores * penalty, scores / penalty), -_LARGEST, _LARGEST)


class _SequenceBias:
    """Adds a bias to the last token of each sequence, if the text so far ends with the sequence's other tokens."""

    def __init__(self, biases: Iterable[tuple[Sequence[int], float]]) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = defaultdict(dict)
        for sequence, bias in biases:
            self._after[tuple(sequence[:-1])][sequence[-1]] = -np.inf if bias < -_LARGEST else min(bias, _LARGEST)
        self._lengths = sorted(set(map(len, self._after)))

    def __call__(self, logits: np.ndarray, history: Sequence[int]) -> None:
        for length in self._lengths:
            if length <= len(history):
                for token, bias in self._after.get(tuple(history[len(history) - length :]), {}).items():
                    if token < len(logits):
                        logits[token] += bias


def _at_lengths(lengths: Sequence[int], change: Callable[[np.ndarray], None]) -> Processor:
    return lambda logits, history: change(logits) if len(history) in lengths else None


def _ban_ngrams(logits: np.ndarray, history: Sequence[int], source: Sequence[int], size: int) -> None:
    """Bans each token that would complete an n-gram of `size` tokens that `source` already contains."""
    if len(source) >= size:
        ngrams = np.lib.stride_tricks.sliding_window_view(np.asarray(source), size)
        _ban(logits, ngrams[(ngrams[:, :-1] == history[len(history) - size + 1 :]).all(axis=1), -1])


def _ban(logits: np.ndarray, tokens: Iterable[int]) -> None:
    logits[_rows(logits, tokens)] = -np.inf


def _force(logits: np.ndarray, tokens: Iterable[int]) -> None:
    logits[:] = -np.inf
    logits[_rows(logits, tokens)] = 0


def _favour(logits: np.ndarray, tokens: Iterable[int], factor: float, steps: int) -> None:
    if steps > 0:
        rows = _finite_rows(logits, tokens)
        growth = np.exp(min(steps * np.log(factor), np.log(_LARGEST))) - 1
        logits[rows] += np.abs(logits[rows]) * growth


def _rows(logits: np.ndarray, tokens: Iterable[int]) -> np.ndarray:
    """Returns the tokens that are within `logits`. A config may name ids beyond the tokenizer's vocabulary."""
    rows = np.fromiter(tokens, np.int64)
    return rows[(rows >= 0) & (rows < len(logits))]


def _finite_rows(logits: np.ndarray, tokens: Iterable[int]) -> np.ndarray:
    rows = _rows(logits, tokens)
    return rows[np.isfinite(logits[rows])]
