"""Turns a measured KL divergence into a warning or a failure."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from llmc.errors import QualityError
from llmc.verification.verdict import LARGE_KL

log = logging.getLogger("llmc")

_REMEDY = "Use --method gptq, a smaller --group-size, a larger --max-size, or 8-bit weights."


def within(figures: Mapping[str, Any], max_kl: float | None) -> bool:
    """Returns whether the KL, and that with each adapter, is within `max_kl`. A NaN fails even without a limit."""
    limit = float("inf") if max_kl is None else max_kl
    return all(item["kl"] <= limit for item in (figures, *figures.get("adapters", {}).values()))


def check_kl(target: str, figures: Mapping[str, Any], max_kl: float | None) -> None:
    for adapter, found in _by_adapter(figures):
        if not found["kl"] <= float("inf"):
            raise QualityError(
                f"The {target} target gives logits that are not finite{adapter}. Export it at a higher precision."
            )
        if max_kl is not None and found["kl"] > max_kl:
            raise QualityError(f"{_describe(target, adapter, found)}, over the limit of {max_kl:g}. {_REMEDY}")


def warn_of_large_loss(target: str, figures: Mapping[str, Any]) -> None:
    for adapter, found in _by_adapter(figures):
        if found["kl"] > LARGE_KL:
            log.warning(
                "%s, which is large: it picks the same token %.0f%% of the time. %s",
                _describe(target, adapter, found),
                100 * found["top1"],
                _REMEDY,
            )


def _by_adapter(figures: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """Returns the base model's figures and each adapter's, with the words that name the adapter in a message."""
    adapters = figures.get("adapters", {})
    return [("", figures), *((f" with the adapter {name}", found) for name, found in adapters.items())]


def _describe(target: str, adapter: str, figures: Mapping[str, Any]) -> str:
    return f"The {target} target's KL{adapter} is {figures['kl']:.4g} over {figures['tokens']:,} tokens"
