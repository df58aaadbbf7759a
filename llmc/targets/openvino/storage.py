"""The weights file: signed integers row by row, padded to whole groups and bytes, and float16 scales."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llmc.compiler.ir import Program
from llmc.compiler.weights import QuantizedWeight, Weight, pack_nibbles
from llmc.targets.weight_files import Encoding, WeightFiles


def lay_out(program: Program, file: str) -> WeightFiles:
    """One file for all stages, because a graph can name only one and the flexible graph reads every weight."""
    files = WeightFiles(Encoding(_describe, _encode))
    files.place((weight for stage in program.stages for weight in stage.graph.weights), file)
    return files


def stored_columns(weight: QuantizedWeight) -> int:
    columns, grid = weight.shape[1], weight.grid
    groups = grid.groups(columns)
    return groups * grid.group_size if grid.group_size and groups > 1 else columns + columns % (8 // weight.bits)


def _describe(weight: Weight) -> Sequence[tuple[tuple[int, ...], Any]]:
    if not isinstance(weight, QuantizedWeight):
        return [(weight.shape[1:], np.float16 if weight.bits == 16 else np.float32)]
    row_bytes = stored_columns(weight) * weight.bits // 8
    return [((row_bytes,), np.int8), ((weight.grid.groups(weight.shape[1]),), np.float16)]


def _encode(weight: Weight, start: int, stop: int) -> Sequence[np.ndarray]:
    if not isinstance(weight, QuantizedWeight):
        rows = weight.read_rows(start, stop)
        return [(rows.half() if weight.bits == 16 else rows).numpy()]
    integers, scales = weight.read_quantized(start, stop)
    if padding := stored_columns(weight) - weight.shape[1]:
        integers = torch.nn.functional.pad(integers, (0, padding))
    return [pack_nibbles(integers) if weight.bits == 4 else integers.numpy(), scales.half().numpy()]
