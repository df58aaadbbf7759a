"""The byte layout of weights in the portable graphs' files.

grouped int4        value + 8, two a byte, as `MatMulNBits` reads them; float32 scales
per-channel int4    two's complement, two a byte; float32 scales
int8                two's complement; float32 scales
anything else       uint16 on `weight_grid`
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from llmc.compiler.ir import Program
from llmc.compiler.weights import QuantizedWeight, Weight, origin, pack_nibbles
from llmc.errors import UnsupportedError
from llmc.targets.qnn.grids import weight_grid
from llmc.targets.weight_files import Encoding, WeightFiles


def is_packed(weight: QuantizedWeight) -> bool:
    """Returns whether a byte holds two values. Not at an odd width, where ONNX would pack across the ends of rows."""
    return weight.bits == 4 and weight.shape[1] % 2 == 0


def byte_values(weight: QuantizedWeight) -> np.ndarray:
    """Returns [256, 1 or 2]: the integers that each byte stands for."""
    byte = np.arange(256)
    if not is_packed(weight):
        return ((byte ^ 128) - 128)[:, None]
    nibbles = np.stack([byte & 15, byte >> 4], -1)
    return (nibbles if weight.grid.group_size else nibbles ^ 8) - 8


def lay_out(program: Program) -> WeightFiles:
    """Returns the weight files: each weight is in that of the first stage that reads it.

    Small weights that several stages read get a file of their own, so that compiling a stage needs no other's matrices.
    """
    homes: dict[Weight, str] = {}
    for stage in program.stages:
        for weight in dict.fromkeys(origin(item)[0] for item in stage.graph.weights):
            if weight not in homes:
                homes[weight] = f"{stage.name}.weights"
            elif not isinstance(weight, QuantizedWeight):
                homes[weight] = "tables.weights"
    files = WeightFiles(Encoding(_describe, _encode), program)
    for weight, file in homes.items():
        files.place([weight], file)
    return files


def _describe(weight: Weight) -> Sequence[tuple[tuple[int, ...], Any]]:
    if not isinstance(weight, QuantizedWeight):
        return [(weight.shape[1:], np.uint16)]
    columns = weight.shape[1]
    return [((columns // 2 if is_packed(weight) else columns,), np.uint8), ((weight.grid.groups(columns),), np.float32)]


def _encode(weight: Weight, start: int, stop: int) -> Sequence[np.ndarray]:
    if not isinstance(weight, QuantizedWeight):
        return [weight_grid(weight).integers(weight.read_rows(start, stop).numpy())]
    integers, scales = weight.read_quantized(start, stop)
    # The compiler would round other scales again, and say nothing.
    if (scales <= 0).any() or not torch.equal(weight.grid.stepped(scales), scales):
        raise UnsupportedError(
            f"{weight.name} has scales that Qualcomm's NPU cannot hold. "
            "The pass that quantized it must take positive scales through `Grid.stepped`."
        )
    packed = pack_nibbles(integers, 8 if weight.grid.group_size else 0) if is_packed(weight) else integers.numpy()
    return [packed, scales.numpy()]
