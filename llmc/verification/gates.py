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
    """Returns whether the KL is within `max_kl`. A NaN fails even without a limit."""
    return bool(figures["kl"] <= (float("inf") if max_kl is None else max_kl))


def check_kl(target: str, figures: Mapping[str, Any], max_kl: float | None) -> None:
    if not within(figures, None):
        raise QualityError(f"The {target} target gives logits that are not finite. Export it at a higher precision.")
    if not within(figures, max_kl):
        raise QualityError(f"{_describe(target, figures)}, over the limit of {max_kl:g}. {_REMEDY}")


def warn_of_large_loss(target: str, figures: Mapping[str, Any]) -> None:
    if figures["kl"] > LARGE_KL:
        log.warning(
            "%s, which is large: it picks the same token %.0f%% of the time. %s",
            _describe(target, figures),
            100 * figures["top1"],
            _REMEDY,
        )


def _describe(target: str, figures: Mapping[str, Any]) -> str:
    return f"The {target} target's KL is {figures['kl']:.4g} over {figures['tokens']:,} tokens"
