"""The method of one stage in one shape, with its inputs and outputs."""

from __future__ import annotations

import torch

from llmc.bundle.ports import Interface
from llmc.compiler.ir import MAIN, Graph, Node, Stage
from llmc.shapes import Shape
from llmc.targets.executorch.constants import Constants
from llmc.targets.executorch.form import HOST_ROWS, Form
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.rules import LAYER_RULES, RULES
from llmc.targets.executorch.values import Method, Value
from llmc.targets.interface import value_port

_NOT_ROUNDED = ("constant", "reshape", "transpose", "slice")


def lower(stage: Stage, shape: Shape, interface: Interface, form: Form, constants: Constants) -> Method:
    lowering = Lowering(shape, interface, form, constants)
    lowered = lower_nodes(lowering, stage.graph)
    lowering.outputs[interface.main_output] = lowered[stage.graph.output]
    lowering.outputs |= {value_port(name): lowered[node] for name, node in stage.graph.further_outputs.items()}
    inputs = [lowering.inputs[port.name] for port in interface.inputs]
    inputs += [lowering.inputs[name] for name in sorted(lowering.inputs) if name.startswith(HOST_ROWS)]
    return Method(inputs, [lowering.outputs[port.name] for port in interface.outputs])


def lower_nodes(lowering: Lowering, graph: Graph) -> dict[Node, Value]:
    """Returns each node's value. A port that is already among `lowering.inputs` is read from there."""
    lowered: dict[Node, Value] = {}
    for node in graph:
        rule = _input if node.op == "input" else RULES.get(node.op) or LAYER_RULES[node.op]
        value = rule(lowering, node, *(lowered[item] for item in node.inputs))
        lowered[node] = (
            lowering.rounded_as(node, value) if node.dtype == "float" and node.op not in _NOT_ROUNDED else value
        )
    return lowered


def _input(lowering: Lowering, node: Node) -> Value:
    port = lowering.interface.main_input if node.attrs["name"] == MAIN else value_port(node.attrs["name"])
    return lowering.input(
        port, (lowering.shape.tokens, *node.shape), torch.int64 if node.dtype == "int" else torch.float32
    )
