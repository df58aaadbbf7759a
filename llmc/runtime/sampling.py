"""Chooses the next token from a row of logits, with the meaning and order that transformers gives each setting."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from llmc.errors import InputError
from llmc.runtime.logit_processors import Processor, penalize

TRANSFORMERS_TOP_K = 50  # applies to a model that asks for sampling and names no top_k

_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "temperature": (lambda value: value >= 0, "0 (greedy) or more"),
    "top_k": (lambda value: isinstance(value, Integral) and int(value) >= 0, "a whole number, 0 (off) or more"),
    "top_p": (lambda value: 0 <= value <= 1, "between 0 and 1 (off)"),
    "min_p": (lambda value: 0 <= value <= 1, "between 0 (off) and 1"),
    "repetition_penalty": (lambda value: value > 0, "above 0 (1 is off)"),
    "typical_p": (lambda value: value > 0, "above 0 (1 is off)"),
    "epsilon_cutoff": (lambda value: 0 <= value < 1, "0 (off) or more, and under 1"),
    "eta_cutoff": (lambda value: 0 <= value < 1, "0 (off) or more, and under 1"),
}


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0

    def __post_init__(self) -> None:
        for name, (is_valid, expected) in _RULES.items():
            value: Any = getattr(self, name)
            if not isinstance(value, Real) or not math.isfinite(value) or not is_valid(value):
                raise InputError(f"{name} must be {expected}, not {value!r}.")

    @classmethod
    def resolve(cls, model_defaults: Mapping[str, Any], **chosen: float | None) -> Sampling:
        """Returns the model's defaults overridden by the user's. Giving top_k, top_p or min_p turns sampling on."""
        given = {name: value for name, value in chosen.items() if value is not None}
        settings: dict[str, Any] = {"temperature": 1.0}
        if model_defaults.get("do_sample"):
            settings["top_k"] = TRANSFORMERS_TOP_K
        for field in fields(cls):
            if model_defaults.get(field.name) is not None:
                settings[field.name] = model_defaults[field.name]
        if given.keys() & {"top_k", "top_p", "min_p"}:
            settings["temperature"] = settings["temperature"] or 1.0
        elif not model_defaults.get("do_sample"):
            settings["temperature"] = 0.0
        settings.update(given)
        return cls(**settings)


class Sampler:
    """Applies `biases`, the repetition penalty and `bans`, in that order, and then picks or draws a token."""

    def __init__(
        self,
        settings: Sampling,
        seed: int | None = None,
        biases: Iterable[Processor] = (),
        bans: Iterable[Processor] = (),
    ) -> None:
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise InputError(f"seed must be a whole number, 0 or more, not {seed!r}.")
        self.settings = settings
        self._processors = list(biases)
        if settings.repetition_penalty != 1:
            self._processors.append(partial(penalize, penalty=settings.repetition_penalty))
        self._processors += bans
        self._random = np.random.default_rng(seed) if settings.temperature else None

    def __call__(self, logits: np.ndarray, history: Sequence[int]) -> int:
        if self._processors:
            logits = logits.copy()
            for process in self._processors:
                process(logits, history)
            if logits.max() == -np.inf:
                raise InputError(
                    "The model's generation config, with any logit bias and constraint, bans every token here. "
                    "Loosen those, or correct the config and export again."
                )
        if self._random is None:
            return int(logits.argmax())
        tokens, weights = self.candidates(logits)
        totals = np.cumsum(weights, dtype=np.float64)
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the tokens that pass the filters, and their unnormalized probabilities."""
        settings = self.settings
        if 0 < settings.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
            logits = logits[tokens]
        else:
            tokens = np.arange(len(logits))
        # The bounds keep an extreme temperature from becoming a float32 zero or infinity.
        weights = np.exp((logits - logits.max()) / min(max(float(settings.temperature), 1e-20), 1e20))
        if settings.top_p < 1:
            total = float(weights.sum(dtype=np.float64))
            # Tokens below this weight sum to less than the mass that top_p cuts, so they need no sorting.
            likely = np.flatnonzero(weights >= min(1.0, (1 - settings.top_p) * total / len(weights)))
            order = likely[np.argsort(-weights[likely])]
            order = order[: np.searchsorted(np.cumsum(weights[order], dtype=np.float64), settings.top_p * total) + 1]
            tokens, weights = tokens[order], weights[order]
        if settings.min_p:
            kept = weights >= settings.min_p
            tokens, weights = tokens[kept], weights[kept]
        if settings.typical_p < 1:
            kept = _typical(weights, settings.typical_p)
            tokens, weights = tokens[kept], weights[kept]
        if settings.epsilon_cutoff:
            kept = _at_least(weights, settings.epsilon_cutoff)
            tokens, weights = tokens[kept], weights[kept]
        if eta := settings.eta_cutoff:
            kept = _at_least(weights, min(eta, math.sqrt(eta) * math.exp(-_distribution(weights)[2])))
            tokens, weights = tokens[kept], weights[kept]
        return tokens, weights


def _distribution(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the probabilities, their negative logarithms, and the entropy."""
    probabilities = weights / weights.sum(dtype=np.float64)
    surprise = -np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
    return probabilities, surprise, float((probabilities * surprise).sum())


def _typical(weights: np.ndarray, mass: float) -> np.ndarray:
    """Returns the mask for typical sampling: the tokens whose surprisal is nearest the entropy, up to `mass`."""
    probabilities, surprise, entropy = _distribution(weights)
    distances = np.abs(surprise - entropy)
    order = np.argsort(distances)
    last = min(int(np.searchsorted(np.cumsum(probabilities[order]), mass)), len(order) - 1)
    return distances <= distances[order[last]]


def _at_least(weights: np.ndarray, probability: float) -> np.ndarray:
    """Returns a mask of the tokens that are at least this probable. The likeliest token is always included."""
    return weights >= min(probability * weights.sum(dtype=np.float64), weights.max())
