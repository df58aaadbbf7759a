"""The inputs and outputs of the static graphs and of the flexible one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from llmc.bundle.ports import Interface
from llmc.compiler.ir import Program, Stage
from llmc.shapes import Shape
from llmc.targets.interface import value_port
from llmc.targets.onnx import cuda
from llmc.targets.onnx.builder import OPSET, OnnxBuilder
from llmc.targets.onnx.kv_cache import OneSequence
from llmc.targets.onnx.lowering import Lowering
from llmc.targets.onnx.rules import RULES
from llmc.targets.weight_files import WeightFiles

_TYPES = {"float": np.float32, "int": np.int64}


def static_graph(
    stage: Stage, shape: Shape, interface: Interface, files: WeightFiles, int8_activations: bool, half: bool = False
) -> OnnxBuilder:
    builder = OnnxBuilder(stage.name, cuda.OPSET if half else OPSET)
    width = stage.graph.input.shape
    x = builder.input(interface.main_input, np.float32 if width else np.int32, (shape.tokens, *width))
    cache = OneSequence(builder, interface, x, shape.tokens, shape.cache)
    lowering = Lowering(RULES, builder, files, int8_activations, cache, half)
    for name, node in stage.graph.further_inputs.items():
        given = builder.input(value_port(name), _TYPES[node.dtype], (shape.tokens, *node.shape))
        lowering.named[name] = builder.reshape(given, 1, -1, *node.shape)
    y = lowering.run(stage.graph, builder.reshape(x, 1, -1, *width))
    _finish(builder, y, interface.main_output, (shape.tokens, stage.graph.output.size))
    for name, node in stage.graph.further_outputs.items():
        _finish(builder, lowering.named[name], value_port(name), (shape.tokens, *node.shape), node.dtype)
    return builder


def flexible_graph(
    program: Program, interface: Interface, files: WeightFiles, int8_activations: bool, half: bool = False
) -> OnnxBuilder:
    """Every stage in one graph, for any token count and cache size. Logits start at row `first_kept`."""
    builder = OnnxBuilder("model", cuda.OPSET if half else OPSET)
    ids = builder.input(interface.main_input, np.int32, ["tokens"])
    cache = OneSequence(builder, interface, ids, "tokens", "cache")
    builder.input(interface.name("positions"), np.int32, ["tokens"])  # declared even if no table needs it
    lowering = Lowering(RULES, builder, files, int8_activations, cache, half)

    def kept_rows(x: str, _size: int) -> str:
        first = builder.input(interface.name("first_kept"), np.int64, [1])
        return builder.op("Slice", x, first, builder.constant([2**31]), builder.constant([1]))

    kept = lower_body(lowering, program, builder.reshape(ids, 1, -1), kept_rows)
    vocabulary = program.vocabulary
    _finish(builder, lower_head(lowering, program, kept), interface.main_output, ("kept", vocabulary))
    return builder


def lower_body(
    lowering: Lowering, program: Program, ids: str, kept_rows: Callable[[str, int], str] | None = None
) -> str:
    x, body = ids, [stage for stage in program.stages if stage.role != "head"]
    for stage in body:
        x = lowering.run(stage.graph, x, kept_rows if stage is body[-1] else None)
    return x


def lower_head(lowering: Lowering, program: Program, hidden: str) -> str:
    slices = [lowering.run(stage.graph, hidden) for stage in program.with_role("head")]
    return slices[0] if len(slices) == 1 else lowering.builder.op("Concat", *slices, axis=2)


def _finish(builder: OnnxBuilder, value: str, name: str, shape: Sequence[int | str], dtype: str = "float") -> None:
    builder.node("Squeeze", [value, builder.constant([0])], [builder.output(name, _TYPES[dtype], shape)])
