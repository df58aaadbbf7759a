"""The static graph of one stage, with its inputs and outputs."""

from __future__ import annotations

import numpy as np

from llmc.bundle.ports import Interface
from llmc.compiler.ir import Node, Stage
from llmc.shapes import Shape
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.qnn.builder import IntegerBuilder, Value
from llmc.targets.qnn.grids import Affine, activation_grid
from llmc.targets.qnn.lowering import Lowering
from llmc.targets.qnn.rules import RULES
from llmc.targets.weight_files import WeightFiles


def static_graph(stage: Stage, shape: Shape, interface: Interface, files: WeightFiles) -> OnnxBuilder:
    lowering = Lowering(IntegerBuilder(stage.name, files, on_host=stage.role == "embedding"), shape, interface)
    values: dict[Node, Value] = {}
    for node in stage.graph:
        rule = _input if node.op == "input" else RULES[node.op]
        values[node] = rule(lowering, node, *(values[item] for item in node.inputs))
    output = stage.graph.output
    lowering.builder.finish(values[output], interface.main_output, (shape.tokens, output.size))
    return lowering.builder.onnx


def _input(lowering: Lowering, node: Node) -> Value:
    builder, tokens, name = lowering.builder, lowering.shape.tokens, lowering.interface.main_input
    if not node.shape:
        return Value(builder.onnx.input(name, np.int32, [tokens]), Affine(1.0, 0, np.int32))
    hidden = builder.onnx.input(name, np.float32, (tokens, *node.shape))
    return lowering.shaped(builder.quantize(hidden, activation_grid(node)), node.shape)
