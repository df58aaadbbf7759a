"""Lazy weights. Each has a shape without any I/O, and is read in tiles of rows."""

from llmc.compiler.weights.base import ArrayWeight, StoredWeight, Weight, made_from
from llmc.compiler.weights.low_rank import AdaptedWeight, Factors
from llmc.compiler.weights.quantized import (
    Grid,
    QuantizedArray,
    QuantizedTile,
    QuantizedWeight,
    RoundedWeight,
    pack_nibbles,
)
from llmc.compiler.weights.stacks import ExpertwiseWeight, StackedWeight, pick_expert_rows
from llmc.compiler.weights.views import (
    ComputedWeight,
    HalfWeight,
    MappedWeight,
    TransposedWeight,
    concat_rows,
    origin,
    slice_rows,
)

__all__ = [
    "AdaptedWeight",
    "ArrayWeight",
    "ComputedWeight",
    "ExpertwiseWeight",
    "Factors",
    "Grid",
    "HalfWeight",
    "MappedWeight",
    "QuantizedArray",
    "QuantizedTile",
    "QuantizedWeight",
    "RoundedWeight",
    "StackedWeight",
    "StoredWeight",
    "TransposedWeight",
    "Weight",
    "concat_rows",
    "made_from",
    "origin",
    "pack_nibbles",
    "pick_expert_rows",
    "slice_rows",
]
