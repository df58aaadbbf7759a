"""The weights file: signed integers row by row, padded to whole groups and bytes, and float16 scales.

With zero points, the integers and the zero points are unsigned, which is the form that the plugins' kernels take.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llmc.compiler.ir import Program
from llmc.compiler.weights import QuantizedWeight, Weight, pack_nibbles
from llmc.compiler.weights.quantized import pack_unsigned
from llmc.targets.weight_files import Encoding, Region, WeightFiles


class WeightsFile(WeightFiles):
    """One file for all stages, because a graph can name only one and the flexible graph reads every weight.

    The flexible graph stacks matrices that the static graphs read one by one. Each of those points at its rows.
    """

    def __init__(self, name: str, flexible: Program, static: Program) -> None:
        super().__init__(Encoding(_describe, _encode), static)
        self._stacked: dict[Weight, tuple[Weight, int]] = {}
        whole = dict.fromkeys(weight for stage in flexible.stages for weight in stage.graph.weights)
        self.place(whole, name)
        for stack in whole:
            row = 0
            for part, start, stop in getattr(stack, "spans", ()):
                if stop - start == part.rows:
                    self._stacked[part] = stack, row
                row += stop - start
        self.place((item for stage in static.stages for item in stage.graph.weights if item not in self._stacked), name)

    def regions(self, weight: Weight) -> list[Region]:
        stack, row = self._stacked.get(weight, (weight, 0))
        return [region.rows(row, row + weight.rows) for region in super().regions(stack)]


def stored_columns(weight: QuantizedWeight) -> int:
    columns, grid = weight.shape[1], weight.grid
    groups = grid.groups(columns)
    return groups * grid.group_size if grid.group_size and groups > 1 else columns + columns % (8 // weight.bits)


def _describe(weight: Weight) -> Sequence[tuple[tuple[int, ...], Any]]:
    if not isinstance(weight, QuantizedWeight):
        return [(weight.shape[1:], np.float16 if weight.bits == 16 else np.float32)]
    row_bytes = stored_columns(weight) * weight.bits // 8
    groups = (weight.grid.groups(weight.shape[1]),)
    return [((row_bytes,), np.int8), (groups, np.float16), *([(groups, np.uint8)] if weight.grid.zero_points else [])]


def _encode(weight: Weight, start: int, stop: int) -> Sequence[np.ndarray]:
    if not isinstance(weight, QuantizedWeight):
        rows = weight.read_rows(start, stop)
        return [(rows.half() if weight.bits == 16 else rows).numpy()]
    integers, scales = weight.read_quantized(start, stop)
    if padding := stored_columns(weight) - weight.shape[1]:
        integers = torch.nn.functional.pad(integers, (0, padding))
    if weight.grid.zero_points:
        points = weight.read_zero_points(start, stop).view(torch.uint8) + 2 ** (weight.bits - 1)
        return [pack_unsigned(integers, weight.bits), scales.half().numpy(), points.numpy()]
    offset = 8 if weight.grid.normal_float else 0
    return [pack_nibbles(integers, offset) if weight.bits == 4 else integers.numpy(), scales.half().numpy()]
