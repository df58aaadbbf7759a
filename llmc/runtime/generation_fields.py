"""Every field of transformers' `GenerationConfig`, and what llmc does with it."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from llmc.errors import InputError


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**62


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and not math.isnan(value) and value < math.inf


def _is_list(value: Any, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_item, value))


def _is_pair(value: Any, is_first: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and len(value) == 2 and is_first(value[0]) and _is_number(value[1])


def _is_ids(value: Any) -> bool:
    return _is_list(value, _is_count)


_COUNT = (_is_count, "a whole number, 0 or more")
_IDS = (
    lambda value: _is_list(value, lambda token: type(token) is int and _is_count(abs(token))),
    "a list of token ids",
)

# Honoured, and checked by `Sampling` or by the session.
SAMPLING_FIELDS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "stop_strings"),
)
# Honoured, each with its check.
_CHECKED_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_length": _COUNT,
    "max_new_tokens": _COUNT,
    "min_length": _COUNT,
    "min_new_tokens": _COUNT,
    "no_repeat_ngram_size": _COUNT,
    "encoder_no_repeat_ngram_size": _COUNT,
    "encoder_repetition_penalty": (lambda value: _is_number(value) and value > 0, "above 0"),
    "suppress_tokens": _IDS,
    "begin_suppress_tokens": _IDS,
    "bad_words_ids": (lambda value: _is_list(value, _is_ids), "a list of lists of token ids"),
    "sequence_bias": (
        lambda value: _is_list(value, lambda pair: _is_pair(pair, _is_ids)),
        "a list of [token ids, bias] pairs",
    ),
    "forced_bos_token_id": (_is_count, "a token id"),
    "forced_eos_token_id": (lambda value: _is_count(value) or _is_ids(value), "a token id, or a list of them"),
    "exponential_decay_length_penalty": (
        lambda value: _is_pair(value, _is_count) and value[1] > 0,
        "[start, a factor above 0]",
    ),
}
HONOURED = frozenset({*SAMPLING_FIELDS, *_CHECKED_FIELDS, "eos_token_id"})

# These change transformers' reply, but llmc does not apply them, so it warns.
WARNED_OF = frozenset(
    {
        *("num_beams", "num_beam_groups", "diversity_penalty", "constraints", "force_words_ids"),
        *("penalty_alpha", "dola_layers", "guidance_scale", "watermarking_config", "token_healing", "top_h"),
        *("num_return_sequences", "max_time", "remove_invalid_values", "is_assistant", "assistant_ensemble_weight"),
    }
)

HARMLESS = frozenset(
    {
        # These apply only to beam search, which has its own warning.
        *("early_stopping", "length_penalty"),
        # These apply only to an empty prompt, a batch or an encoder.
        *("bos_token_id", "pad_token_id", "decoder_start_token_id"),
        # These change how transformers computes the reply, not the reply itself.
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
        *("compile_config", "disable_compile", "continuous_batching_config", "renormalize_logits"),
        # Speculative decoding keeps the model's own choices.
        *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
        # These choose extra outputs, or describe the file.
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
        *("transformers_version", "_from_model_config"),
    }
)

# Values that have no effect. Older configs spell out all of transformers' defaults, including a `max_length` of 20.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"), 0),
    **dict.fromkeys(("typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("token_healing", "remove_invalid_values", "is_assistant"), False),
    "max_length": 20,
}


def active_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields whose values have an effect. Raises if one that llmc would apply is malformed."""
    active = {name: value for name, value in config.items() if value not in (None, [], _NEUTRAL.get(name))}
    for name, (is_valid, expected) in _CHECKED_FIELDS.items():
        if name in active and not is_valid(active[name]):
            raise InputError(f"{name} must be {expected}, not {reprlib.repr(active[name])}.")
    return active


def describe_ignored(names: set[str]) -> str:
    return (
        f"The model's generation config sets {', '.join(sorted(names))}, which llmc does not apply. "
        "Its replies may differ from transformers'."
    )
