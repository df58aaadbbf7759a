"""The quantize and dequantize ops on activations, as ExecuTorch's delegates expect to find them."""

from __future__ import annotations

import torch

from llmc.compiler.ir import Node
from llmc.targets.executorch.values import Value

# Real text can exceed the calibrated range, and clipping costs far more than giving up one bit in sixteen.
HEADROOM = 2.0
CHOOSE_SCALES = "quantized_decomposed.choose_qparams_per_token_asymmetric.default"
QUANTIZE = "quantized_decomposed.quantize_per_tensor.default"
DEQUANTIZE = "quantized_decomposed.dequantize_per_tensor.default"
_SMALLEST_PEAK = 1e-12


def peak(node: Node) -> float:
    """Returns the largest magnitude that the node's quantized output must represent, with headroom."""
    assert node.range is not None, f"{node} has no calibrated range"
    return HEADROOM * max(-node.range.low, node.range.high)


def int16_scale(largest: float) -> float:
    return max(largest, _SMALLEST_PEAK) / 32767


def to_integers(x: Value, scale: float, dtype: torch.dtype) -> Value:
    return Value(QUANTIZE, x.shape, dtype, (x, *_grid(scale, dtype)))


def from_integers(x: Value, scale: float) -> Value:
    return Value(DEQUANTIZE, x.shape, args=(x, *_grid(scale, x.dtype)))


def _grid(scale: float, dtype: torch.dtype) -> tuple[object, ...]:
    return scale, 0, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype


def through_int8(x: Value) -> Value:
    """Quantizes each row to int8 and back, with a scale that is chosen at run time."""
    row = (*x.shape[:-1], 1)
    chosen = Value(CHOOSE_SCALES, row, args=(x, torch.int8))
    scale, zero = Value("getitem", row, torch.float64, (chosen, 0)), Value("getitem", row, torch.int64, (chosen, 1))
    grid = (scale, zero, -128, 127, torch.int8)
    integers = Value("quantized_decomposed.quantize_per_token.default", x.shape, torch.int8, (x, *grid))
    return Value("quantized_decomposed.dequantize_per_token.default", x.shape, args=(integers, *grid, torch.float32))
