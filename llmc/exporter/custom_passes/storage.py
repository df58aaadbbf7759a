"""Checks that the targets can store the weights of a user's pass exactly.

Targets pack integers and scales without checking them, so a mistake would otherwise show only as lost accuracy.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Node
from llmc.compiler.weights import Grid, QuantizedWeight, RoundedWeight, Weight
from llmc.compiler.weights.imported import KeptWeight
from llmc.errors import UnsupportedError
from llmc.passes.quantize.formats import check_grid


def stored_parts(weight: Weight) -> Iterator[Weight]:
    """Yields the weights that a slice or stack is made of, or else the weight itself."""
    for source, _, _ in getattr(weight, "spans", ()):
        yield from stored_parts(source)
    if not hasattr(weight, "spans"):
        yield weight


def check_format(node: Node, role: str, weight: Weight, capabilities: Capabilities, final: bool) -> None:
    """Raises if a target lacks the weight's format. It reads no values. `final` means that `quantize` has run."""
    is_matrix = role in node.matrices
    if isinstance(weight, QuantizedWeight):
        if not is_matrix:
            raise UnsupportedError(
                f"The {role} of {node} is quantized, and targets hold only the matrices of ops such as linear "
                "and embedding that way. Keep it as floats."
            )
        check_grid(weight.grid, node, weight, capabilities)
    elif weight.bits not in (capabilities.float_bits if is_matrix and final else (16, 32)):
        raise UnsupportedError(
            f"A chosen target cannot hold the {role} of {node} as {weight.bits}-bit floats. "
            "Run the pass before `quantize`, or give it a format from `llmc.choose_format`."
        )


def off_grid(weight: QuantizedWeight, capabilities: Capabilities) -> str | None:
    """Returns the first way in which a weight's values break its grid's rules, or None. It reads tile by tile."""
    if type(weight) in (RoundedWeight, KeptWeight) and type(weight.grid) is Grid:
        return None
    problems = (_tile_off_grid(weight, start, stop, capabilities) for start, stop in weight.tiles())
    return next(filter(None, problems), None)


def _tile_off_grid(weight: QuantizedWeight, start: int, stop: int, capabilities: Capabilities) -> str | None:
    # Use a plain Grid, because targets ignore whatever a subclass overrides.
    grid = Grid(**{name: getattr(weight.grid, name) for name in Grid.__dataclass_fields__})
    rows, columns = stop - start, weight.shape[1]
    integers, scales = weight.read_quantized(start, stop)
    if (integers.dtype, integers.shape) != (torch.int8, (rows, columns)):
        return f"its integers are {integers.dtype} {list(integers.shape)}, not torch.int8 {[rows, columns]}"
    if (scales.dtype, scales.shape) != (torch.float32, (rows, grid.groups(columns))):
        return f"its scales are {scales.dtype} {list(scales.shape)}, not torch.float32 {[rows, grid.groups(columns)]}"
    if integers.min() < grid.lowest or integers.max() > grid.highest:
        return f"its integers must lie in {grid.lowest}..{grid.highest}, as those of grid.round do"
    if grid.zero_points:
        points = weight.read_zero_points(start, stop)
        if (points.dtype, points.shape) != (torch.int8, scales.shape):
            return f"its zero points are {points.dtype} {list(points.shape)}, not torch.int8 {list(scales.shape)}"
        if points.min() < grid.lowest or points.max() > grid.highest:
            return f"its zero points must lie in {grid.lowest}..{grid.highest}"
    if not scales.isfinite().all() or not torch.equal(grid.storable(scales), scales):
        return "its scales must be finite, and pass through grid.storable"
    if not torch.equal(grid.stepped(scales), scales):
        return "its scales must pass through grid.stepped"
    if not (grid.signed_scales and capabilities.signed_scales) and scales.min() < 0:
        return "its scales must be positive"
    if type(weight).read_rows is not QuantizedWeight.read_rows:
        stored = QuantizedWeight.read_rows(weight, start, stop)
        if not torch.allclose(weight.read_rows(start, stop), stored, rtol=1e-5, atol=0):
            return "its read_rows gives other values than its integers times its scales, which is all that is stored"
    return None
