"""The method of one stage in one shape, with its inputs and outputs."""

from __future__ import annotations

import torch

from llmc.bundle.ports import Interface
from llmc.compiler.ir import Node, Stage
from llmc.shapes import Shape
from llmc.targets.executorch.constants import Constants
from llmc.targets.executorch.form import Form
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.rules import RULES
from llmc.targets.executorch.values import Method, Value

_NOT_ROUNDED = ("constant", "reshape", "transpose", "slice")


def lower(stage: Stage, shape: Shape, interface: Interface, form: Form, constants: Constants) -> Method:
    lowering = Lowering(shape, interface, form, constants)
    lowered: dict[Node, Value] = {}
    for node in stage.graph:
        rule = _input if node.op == "input" else RULES[node.op]
        value = rule(lowering, node, *(lowered[item] for item in node.inputs))
        lowered[node] = (
            lowering.rounded_as(node, value) if node.dtype == "float" and node.op not in _NOT_ROUNDED else value
        )
    lowering.outputs[interface.main_output] = lowered[stage.graph.output]
    inputs = [lowering.inputs[port.name] for port in interface.inputs]
    return Method(inputs, [lowering.outputs[port.name] for port in interface.outputs])


def _input(lowering: Lowering, node: Node) -> Value:
    if node.shape:
        return lowering.input(lowering.interface.main_input, (lowering.shape.tokens, *node.shape))
    return lowering.input(lowering.interface.main_input, (lowering.shape.tokens,), torch.int64)
