"""One of the user's passes as the pipeline runs it, with more checks than a built-in one gets."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from llmc.compiler.calibration import Calibration
from llmc.compiler.input_files import InputFiles
from llmc.compiler.ir import GraphError, Node, Program
from llmc.compiler.pipeline import Context, Pass, pass_name, place_of
from llmc.compiler.weights import QuantizedWeight, Weight
from llmc.errors import Error, InputError, UnsupportedError
from llmc.exporter.custom_passes.calibration import NoText, Remembering
from llmc.exporter.custom_passes.comparison import same_program
from llmc.exporter.custom_passes.description import named_files
from llmc.exporter.custom_passes.loading import make_pass
from llmc.exporter.custom_passes.storage import check_format, off_grid, stored_parts
from llmc.inputs.options import PassSpec
from llmc.passes.legalize import legalize


class CustomStep(Pass):
    def __init__(self, given: Any) -> None:
        spec = given if isinstance(given, PassSpec) else PassSpec(given)
        named = isinstance(spec.name, str)
        self.inner = make_pass(spec.name, spec.options) if named else spec.name
        self.options = _options(self.inner, spec)
        own_name = pass_name(type(self.inner)) if "name" in self.options else getattr(self.inner, "name", None)
        self._name = spec.name if named and ":" not in spec.name else own_name or pass_name(type(self.inner))
        self.side, self.anchor = self._place(spec)
        self.source_files = _source_file(type(self.inner))
        self.inputs = InputFiles()  # the files that its options name
        self.inputs.add(*named_files(self.options))
        self.after_quantize = True  # cleared if the pass is placed before `quantize`
        self.changed: bool | None = None  # whether it has changed the program; None until it has run
        self.calibrates = False  # known once it has run
        self.made: WeakKeyDictionary[Weight, str] = WeakKeyDictionary()  # each lazy weight that it added -> its node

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
        """Returns ("before" or "after", the anchor's name), from the recipe or else from the class."""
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

        self.inputs.check()
        try:
            with self._named_in_errors(at_node=True):
                result = self.inner.run(program, replace(context, load_calibration=load_calibration))
        finally:
            self.inputs.accept_changes()  # an option may name a file that the pass writes
        if isinstance(result, Program):
            self._inspect(program, result, context)
        return result

    def _inspect(self, before: Program, after: Program, context: Context) -> None:
        old_ops = {node.op for node in before.find()}
        old = {(node.op, role, part) for node in before.find() for role, part in _weights_of(node)}
        added: dict[Weight, Node] = {}
        if lacking := {node.op for node in after.find()} - old_ops - context.capabilities.ops:
            for node in legalize(after, context.capabilities).find():
                if node.op in lacking:
                    raise UnsupportedError(f"Pass {self.name} added {node}, and a chosen target has no op {node.op}.")
        for node in after.find():
            for role, weight in _weights_of(node):
                if (node.op, role, weight) not in old:
                    with self._named_in_errors():
                        check_format(node, role, weight, context.capabilities, self.after_quantize)
                    added[weight] = node
        known = {weight for _, _, weight in old}
        added = {weight: node for weight, node in added.items() if weight not in known}
        self.made.update({weight: repr(node) for weight, node in added.items()})
        if not context.planning:
            for weight, node in added.items():
                if isinstance(weight, QuantizedWeight) and (problem := off_grid(weight, context.capabilities)):
                    raise GraphError(f"the quantized weight of {node} is not on its grid: {problem}")
        self.changed = self.changed or not same_program(before, after, read_weights=not context.planning)

    @contextmanager
    def _named_in_errors(self, at_node: bool = False) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if not isinstance(error, GraphError):  # the pipeline already names the pass in a GraphError
                error.args = (f"Pass {self.name}{place_of(error) if at_node else ''}: {error}",)
            raise


def _weights_of(node: Node) -> Iterator[tuple[str, Weight]]:
    return ((role, part) for role, weight in node.weights.items() for part in stored_parts(weight))


def _source_file(kind: type) -> list[Path]:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return [Path(file)] if file else []


def _options(step: Any, spec: PassSpec) -> dict[str, Any]:
    if is_dataclass(step):
        return {field.name: getattr(step, field.name) for field in fields(step) if field.init}
    if isinstance(spec.name, str):
        return dict(spec.options)
    hidden = ("name", "before", "after")
    return {key: value for key, value in getattr(step, "__dict__", {}).items() if key[0] != "_" and key not in hidden}
