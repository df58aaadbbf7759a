"""The inputs and outputs of the static graphs and of the flexible one."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from llmc.compiler.ir import Program, Stage
from llmc.shapes import Shape
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.onnx.lowering import Lowering
from llmc.targets.onnx.rules import RULES
from llmc.targets.weight_files import WeightFiles


def static_graph(stage: Stage, shape: Shape, files: WeightFiles, int8_activations: bool) -> OnnxBuilder:
    builder = OnnxBuilder(stage.name)
    width = stage.graph.input.shape
    name, dtype = ("hidden", np.float32) if width else ("ids", np.int32)
    x = builder.input(name, dtype, (shape.tokens, *width))
    lowering = _lowering(builder, files, int8_activations, shape.tokens, shape.cache)
    y = lowering.run(stage.graph, builder.reshape(x, 1, -1, *width))
    # ONNX values need distinct names, so the engine presents `hidden_out` as `hidden`.
    _finish(builder, y, "logits" if stage.role == "head" else "hidden_out", (shape.tokens, stage.graph.output.size))
    return builder


def flexible_graph(program: Program, files: WeightFiles, int8_activations: bool) -> OnnxBuilder:
    """Every stage in one graph, for any token count and cache size. Logits start at row `first_kept`."""
    builder = OnnxBuilder("model")
    lowering = _lowering(builder, files, int8_activations, "tokens", "cache")

    def kept_rows(x: str, _size: int) -> str:
        first = builder.input("first_kept", np.int64, [1])
        return builder.op("Slice", x, first, builder.constant([2**31]), builder.constant([1]))

    kept = lower_body(lowering, program, builder.reshape(builder.input("ids", np.int32, ["tokens"]), 1, -1), kept_rows)
    vocabulary = sum(stage.graph.output.size for stage in program.with_role("head"))
    _finish(builder, lower_head(lowering, program, kept), "logits", ("kept", vocabulary))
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


def _finish(builder: OnnxBuilder, value: str, name: str, shape: Sequence[int | str]) -> None:
    builder.node("Squeeze", [value, builder.constant([0])], [builder.output(name, np.float32, shape)])


def _lowering(
    builder: OnnxBuilder, files: WeightFiles, int8_activations: bool, tokens: int | str, cache_size: int | str
) -> Lowering:
    def positions() -> str:
        return builder.reshape(builder.input("positions", np.int32, [tokens]), 1, -1)

    def lengths() -> tuple[str, str]:
        last = builder.op("Gather", builder.input("positions", np.int32, [tokens]), builder.constant([-1]))
        return last, builder.op("Add", builder.op("Squeeze", last), builder.constant(1, np.int32))

    def cache(slot: int, role: str, heads: int, size: int) -> tuple[str, str]:
        shape = (1, heads, cache_size, size)
        past = builder.input(f"past_{role}_{slot}", np.float32, shape)
        return past, builder.output(f"present_{role}_{slot}", np.float32, shape)

    return Lowering(RULES, builder, files, int8_activations, positions, lengths, cache)
