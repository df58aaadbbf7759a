"""The static graph of one stage, with its inputs and outputs."""

from __future__ import annotations

import numpy as np

from llmc.bundle.ports import Interface
from llmc.compiler.ir import MAIN, Node, Stage
from llmc.shapes import Shape
from llmc.targets.interface import value_port
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.qnn.builder import IntegerBuilder, Value
from llmc.targets.qnn.grids import activation_grid
from llmc.targets.qnn.lowering import Lowering
from llmc.targets.qnn.recurrences import takes_floats
from llmc.targets.qnn.rules import RULES
from llmc.targets.weight_files import WeightFiles


def static_graph(
    stage: Stage, shape: Shape, interface: Interface, files: WeightFiles, keys_shaped_as_values: bool = False
) -> OnnxBuilder:
    builder = IntegerBuilder(stage.name, files, on_host=stage.role == "embedding")
    lowering = Lowering(builder, shape, interface, keys_shaped_as_values)
    values: dict[Node, Value] = {}
    for node in stage.graph:
        rule = _input if node.op == "input" else RULES[node.op]
        inputs = [values[item] for item in node.inputs]
        if not takes_floats(node):
            inputs = [builder.convert(x, x.grid) if x.is_float else x for x in inputs]
        values[node] = rule(lowering, node, *inputs)
    output = stage.graph.output
    lowering.builder.finish(values[output], interface.main_output, (shape.tokens, output.size))
    for name, node in stage.graph.further_outputs.items():
        lowering.builder.finish(values[node], value_port(name), (shape.tokens, *node.shape))
    return lowering.builder.onnx


def _input(lowering: Lowering, node: Node) -> Value:
    builder, name = lowering.builder, node.attrs["name"]
    port = lowering.interface.main_input if name == MAIN else value_port(name)
    given = builder.onnx.input(
        port, np.int32 if node.dtype == "int" else np.float32, (lowering.shape.tokens, *node.shape)
    )
    x = builder.quantize(given, activation_grid(node))
    return lowering.shaped(x, node.shape) if node.shape else x
