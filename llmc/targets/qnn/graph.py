"""The static graph of one stage, with its inputs and outputs."""

from __future__ import annotations

import numpy as np

from llmc.compiler.ir import Node, Stage
from llmc.shapes import Shape
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.qnn.builder import IntegerBuilder, Value
from llmc.targets.qnn.grids import Affine, activation_grid
from llmc.targets.qnn.lowering import Lowering
from llmc.targets.qnn.rules import RULES
from llmc.targets.weight_files import WeightFiles


def static_graph(stage: Stage, shape: Shape, files: WeightFiles) -> OnnxBuilder:
    lowering = Lowering(IntegerBuilder(stage.name, files, on_host=stage.role == "embedding"), shape)
    values: dict[Node, Value] = {}
    for node in stage.graph:
        rule = _input if node.op == "input" else RULES[node.op]
        values[node] = rule(lowering, node, *(values[item] for item in node.inputs))
    output = stage.graph.output
    # ONNX values need distinct names, so the engine presents `hidden_out` as `hidden`.
    name = "logits" if stage.role == "head" else "hidden_out"
    lowering.builder.finish(values[output], name, (shape.tokens, output.size))
    return lowering.builder.onnx


def _input(lowering: Lowering, node: Node) -> Value:
    builder, tokens = lowering.builder, lowering.shape.tokens
    if not node.shape:
        return Value(builder.onnx.input("ids", np.int32, [tokens]), Affine(1.0, 0, np.int32))
    hidden = builder.onnx.input("hidden", np.float32, (tokens, *node.shape))
    return lowering.shaped(builder.quantize(hidden, activation_grid(node)), node.shape)
