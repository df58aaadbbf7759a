"""One of the user's passes as the pipeline runs it, with more checks than a built-in one gets."""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from llmc.compiler.calibration import Calibration
from llmc.compiler.ir import GraphError, Node, Program
from llmc.compiler.pipeline import Context, Pass, pass_name, place_of
from llmc.compiler.weights import QuantizedWeight, Weight, origin
from llmc.errors import Error, InputError, UnsupportedError
from llmc.exporter.custom_passes.calibration import NoText, Remembering
from llmc.exporter.custom_passes.loading import make_pass
from llmc.inputs.options import PassSpec

_SAMPLED_ROWS = 16


class CustomStep(Pass):
    def __init__(self, given: Any) -> None:
        spec = given if isinstance(given, PassSpec) else PassSpec(given)
        named = isinstance(spec.name, str)
        self.inner = make_pass(spec.name, spec.options) if named else spec.name
        self.options = _options(self.inner, spec)
        own_name = pass_name(type(self.inner)) if "name" in self.options else getattr(self.inner, "name", None)
        self._name = spec.name if named and ":" not in spec.name else own_name or pass_name(type(self.inner))
        self.side, self.anchor = self._place(spec)
        self.calibrates = False  # known once it has run
        self.made: WeakKeyDictionary[Weight, str] = WeakKeyDictionary()  # the lazy weights that it added, and where

    @property
    def name(self) -> str:
        return self._name

    @property
    def place(self) -> str:
        return f"{self.side} {self.anchor}"

    @property
    def means_to_change(self) -> bool:
        return bool(getattr(self.inner, "changes_model", False))

    def _place(self, spec: PassSpec) -> tuple[str, str]:
        """The recipe's choice, else the class's."""
        sides = ("before", "after")
        places = [(side, getattr(spec, side)) for side in sides if getattr(spec, side)] or [
            (side, getattr(self.inner, side))
            for side in sides
            if side not in self.options and getattr(self.inner, side, None)
        ]
        if len(places) > 1:
            raise InputError(f"Pass {self.name} has both 'before' and 'after'. Keep one.")
        return places[0] if places else ("after", "fuse")

    def run(self, program: Program, context: Context) -> Program:
        def load_calibration() -> Calibration:
            self.calibrates = True
            if context.planning:
                return NoText([[0]], context.cache, context.progress)
            return Remembering.of(context.calibration)

        try:
            result = self.inner.run(program, replace(context, load_calibration=load_calibration))
        except Error as error:
            if not isinstance(error, GraphError):  # the pipeline names the pass in those
                error.args = (f"Pass {self.name}{place_of(error)}: {error}",)
            raise
        if isinstance(result, Program):
            self._inspect(program, result, context)
        return result

    def _inspect(self, before: Program, after: Program, context: Context) -> None:
        old_ops = {node.op for node in before.find()}
        old = {origin(weight)[0] for node in before.find() for weight in node.weights.values()}
        added: dict[Weight, Node] = {}
        for node in after.find():
            if node.op not in old_ops and node.op not in context.capabilities.ops:
                raise UnsupportedError(f"Pass {self.name} added {node}, and a chosen target has no op {node.op}.")
            added |= {root: node for weight in node.weights.values() if (root := origin(weight)[0]) not in old}
        self.made.update({weight: repr(node) for weight, node in added.items()})
        if not context.planning:
            quantized = [weight for weight in added if isinstance(weight, QuantizedWeight)]
            for weight in {(type(item), item.grid, item.shape): item for item in quantized}.values():
                if problem := _off_grid(weight):
                    raise GraphError(f"the quantized weight of {added[weight]} is not on its grid: {problem}")


def _options(step: Any, spec: PassSpec) -> dict[str, Any]:
    if is_dataclass(step):
        return {field.name: getattr(step, field.name) for field in fields(step) if field.init}
    if isinstance(spec.name, str):
        return dict(spec.options)
    hidden = ("name", "before", "after")
    return {key: value for key, value in getattr(step, "__dict__", {}).items() if key[0] != "_" and key not in hidden}


def _off_grid(weight: QuantizedWeight) -> str | None:
    """From its first rows. Targets pack integers and scales unchecked, so a slip here would only show as noise."""
    rows, columns, grid = min(weight.rows, _SAMPLED_ROWS), weight.shape[1], weight.grid
    integers, scales = weight.read_quantized(0, rows)
    if (integers.dtype, integers.shape) != (torch.int8, (rows, columns)):
        return f"its integers are {integers.dtype} {list(integers.shape)}, not torch.int8 {[rows, columns]}"
    if (scales.dtype, scales.shape) != (torch.float32, (rows, grid.groups(columns))):
        return f"its scales are {scales.dtype} {list(scales.shape)}, not torch.float32 {[rows, grid.groups(columns)]}"
    if integers.min() < grid.lowest or integers.max() > grid.highest:
        return f"its integers must lie in {grid.lowest}..{grid.highest}, as those of grid.round do"
    if not scales.isfinite().all() or not torch.equal(grid.storable(scales), scales):
        return "its scales must be finite, and pass through grid.storable"
    if not grid.signed_scales and scales.min() < 0:
        return "its scales must be positive"
    return None
