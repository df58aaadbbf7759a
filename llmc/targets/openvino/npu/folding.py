"""Lowers each layer to a function that takes its weights as inputs. Layers whose functions are equal share one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from llmc.bundle.functions import Call, WeightInput
from llmc.bundle.ports import Interface
from llmc.compiler.ir import Graph, Program, Stage
from llmc.compiler.structure import split_layers
from llmc.shapes import Shape
from llmc.targets.base import graph_name
from llmc.targets.openvino.arithmetic import MASKED_IN_FLOAT16
from llmc.targets.openvino.builder import ELEMENT_TYPES, IrBuilder, Literals, Value
from llmc.targets.openvino.static_graph import static_graph
from llmc.targets.weight_files import Region, WeightFiles


@dataclass(frozen=True)
class LoweredFunction:
    """The content of a function's files. Equal functions compile to the same blob."""

    xml: bytes
    constants: bytes
    weights: tuple[WeightInput, ...]
    graph: Graph = field(compare=False)  # of the first layer that calls it
    shape: Shape = field(compare=False)


@dataclass
class Kind:
    """Layers, or slices of the head, that call the same function in each shape."""

    name: str
    functions: dict[str, LoweredFunction]
    callers: int = 0

    @property
    def is_layer(self) -> bool:
        return self.name.startswith("layer")


class Folding:
    """The functions of a program's chunks and head, and the calls that replace each static graph on an NPU.

    The embedding is left out. It is a lookup, which stays on the CPU.
    """

    def __init__(self, program: Program, interfaces: Mapping[str, Interface], files: WeightFiles) -> None:
        self._files = files
        self._kinds: dict[tuple[LoweredFunction, ...], Kind] = {}
        self._names: dict[LoweredFunction, str] = {}
        self.calls: dict[tuple[str, Shape], list[Call]] = {}  # by the stage's name and the shape
        for stage in program.stages:
            if stage.role != "embedding":
                for number, graph in enumerate(split_layers(stage.graph)):
                    self._add(replace(stage, graph=graph), interfaces[stage.name], number == 0)

    @property
    def kinds(self) -> list[Kind]:
        return list(self._kinds.values())

    @property
    def functions(self) -> dict[str, LoweredFunction]:
        return {name: function for function, name in self._names.items()}

    def _add(self, part: Stage, interface: Interface, first: bool) -> None:
        builders = {shape: _FunctionBuilder(interface) for shape in part.shapes}
        for shape, builder in builders.items():
            static_graph(part, shape, interface, MASKED_IN_FLOAT16, builder, self._files)
        functions = tuple(builder.function(part.graph, shape) for shape, builder in builders.items())
        kind = self._kinds.setdefault(functions, Kind(self._kind_name(part), {}))
        kind.callers += 1
        for function, builder in zip(functions, builders.values(), strict=True):
            if function not in self._names:
                cache = function.shape.cache if any(node.states for node in part.graph) else 0
                name = graph_name(replace(part, name=kind.name), function.shape.tokens, cache)
                # Sliding-window layers can have one graph for several cache sizes, and so can a final norm.
                self._names[function], kind.functions[name] = name, function
            renamed = {} if first else {interface.main_input: interface.main_output}
            ports = {own: renamed.get(port, port) for own, port in builder.ports.items()}
            call = Call(self._names[function], ports, builder.offsets)
            self.calls.setdefault((part.name, function.shape), []).append(call)

    def _kind_name(self, part: Stage) -> str:
        prefix = "logits" if part.role == "head" else "layer" if part.graph.layers else "final"
        return f"{prefix}{sum(kind.name.startswith(prefix) for kind in self._kinds.values())}"


class _FunctionBuilder(IrBuilder):
    """Turns every weight into an input, and keeps the layer's number out of all names."""

    def __init__(self, interface: Interface) -> None:
        self._roles = {port.name: port.role for port in (*interface.inputs, *interface.outputs)}
        self._constants = Literals(0)
        super().__init__("function", self._constants)
        self.ports: dict[str, str] = {}  # the function's name -> the stage's
        self.offsets: list[int] = []
        self._weights: dict[tuple[object, ...], tuple[WeightInput, Value]] = {}

    def function(self, graph: Graph, shape: Shape) -> LoweredFunction:
        weights = tuple(weight for weight, _ in self._weights.values())
        return LoweredFunction(self.xml({}), bytes(self._constants.content), weights, graph, shape)

    def input(self, name: str, element_type: str, shape: Sequence[int]) -> Value:
        return super().input(self._port(name), element_type, shape)

    def output(self, name: str, value: Value) -> None:
        super().output(self._port(name), value)

    def stored(self, region: Region, shape: Sequence[int] | None = None, element_type: str = "") -> Value:
        if not region.file:  # a literal
            return super().stored(region, shape, element_type)
        shape, element_type = shape or region.shape, element_type or ELEMENT_TYPES[region.dtype]
        if element_type == "f32":  # the chip would narrow a float32 input again at every step
            return self.convert(self._weight(region, "f16", shape, "float32"), "f32")
        return self._weight(region, element_type, shape, "same")

    def dequantized(
        self, integers: Region, scales: Region, shape: Sequence[int], element_type: str, points: Region | None = None
    ) -> Value:
        """Puts the groups first, as OpenVINO's own NPU pipeline does, so that each group's product reads one block."""
        assert points is None  # the chips' capabilities have no zero points
        if len(shape) == 2:
            return super().dequantized(integers, scales, shape, element_type)
        rows, groups, size = shape
        values = self.convert(self._weight(integers, element_type, (groups, rows, size), "by_row"), "f16")
        values = self.op("Multiply", values, self._weight(scales, "f16", (groups, rows, 1), "by_row"))
        return self.transpose(values, 1, 0, 2)

    def _label(self, kind: str, name: str) -> str:
        return kind

    def _weight(
        self, region: Region, element_type: str, shape: Sequence[int], stored: Literal["same", "float32", "by_row"]
    ) -> Value:
        key = (region.offset, element_type, *shape)
        if key not in self._weights:
            weight = WeightInput(f"weight{len(self._weights)}", stored)
            self._weights[key] = weight, super().input(weight.name, element_type, shape)
            self.offsets.append(region.offset)
        return self._weights[key][1]

    def _port(self, name: str) -> str:
        """Returns the function's name for a port of the stage: its role and its number, such as `state_in_2`."""
        own = next((own for own, port in self.ports.items() if port == name), f"{self._roles[name]}_{len(self.ports)}")
        self.ports[own] = name
        return own
