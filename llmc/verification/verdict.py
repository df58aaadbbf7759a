"""Puts a measured KL divergence into words, and says what to try when it is high."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from llmc.inputs.precision import Precision

FAIR_KL, LARGE_KL = 0.15, 0.4

# (the highest KL, the grade, what it means)
_GRADES = (
    (0.02, "excellent", "it predicts almost exactly what the original model does"),
    (FAIR_KL, "good", "a small loss, which changes the wording of some replies"),
    (LARGE_KL, "fair", "a noticeable loss, so expect more mistakes than the original model makes"),
    (float("inf"), "poor", "a large loss, so expect wrong or garbled replies"),
)


def verdict(kl: float, recipe: Mapping[str, Any], precision: str) -> dict[str, Any]:
    """Returns the `grade`, its `meaning`, and the `advice` that applies to an export with this resolved recipe."""
    grade, meaning = next((row[1:] for row in _GRADES if kl <= row[0]), _GRADES[-1][1:])
    return {
        "grade": grade,
        "meaning": meaning,
        "advice": [] if kl <= FAIR_KL else _advice(recipe, Precision(precision)),
    }


def _advice(recipe: Mapping[str, Any], precision: Precision) -> list[str]:
    """Returns the remedies that the export has not used yet, those that add no size first."""
    advice = []
    if precision.quantized and recipe.get("method") != "gptq":
        advice.append("calibrate, with --method gptq")
    elif precision.quantized:
        advice.append("calibrate on more text that is like your prompts, with -d FILE and --calibration-tokens")
    if recipe.get("cache_precision") == "int8":
        advice.append("leave out --cache-precision int8")
    if recipe.get("overrides"):
        advice.append("give the overridden modules more bits")
    if precision.weight_bits == 4:
        limit = "a larger --max-size" if recipe.get("max_size") else "--max-size"
        advice.append(f"give the most sensitive weights more bits, with {limit}")
        advice.append(f"use 8-bit weights, with -p A{precision.activation_bits}W8")
    elif precision.activation_bits == 8:
        advice.append("use 16-bit activations, with -p A16W8")
    else:
        advice.append("compare with -t onnx -p FP32, to tell rounding from a fault")
    return advice
