"""Writes the static graphs, which take the KV cache as inputs and return the step's new keys and values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from llmc.bundle.ports import Interface
from llmc.bundle.state import State
from llmc.compiler.ir import Node, Stage
from llmc.shapes import Shape
from llmc.targets.interface import value_port
from llmc.targets.openvino.attention import by_head, masked
from llmc.targets.openvino.builder import ELEMENT_TYPES, IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.openvino.rules import RULES
from llmc.targets.weight_files import WeightFiles


def static_graph(
    stage: Stage, shape: Shape, interface: Interface, masked_score: float, builder: IrBuilder, files: WeightFiles
) -> None:
    width = stage.graph.input.shape
    x = builder.input(interface.main_input, "f32" if width else "i32", (shape.tokens, *width))
    cache = _ReturnedCache(builder, files, interface, shape, masked_score)
    lowering = Lowering(RULES, builder, files, cache, shape.tokens > 1)
    for name, node in stage.graph.further_inputs.items():
        given = builder.input(value_port(name), "i32" if node.dtype == "int" else "f32", (shape.tokens, *node.shape))
        lowering.named[name] = builder.unsqueeze(given, 0)
    y = builder.reshape(lowering.run(stage.graph, builder.unsqueeze(x, 0)), shape.tokens, stage.graph.output.size)
    builder.output(interface.main_output, y)
    for name, node in stage.graph.further_outputs.items():
        # The output gets a Reshape of its own to name, because the value may be another output too.
        port, sizes = value_port(name), builder.constant([shape.tokens, *node.shape])
        builder.output(port, builder.op("Reshape", lowering.named[name], sizes, name=port, special_zero=False))


@dataclass(frozen=True)
class _ReturnedCache:
    builder: IrBuilder
    files: WeightFiles
    interface: Interface
    shape: Shape
    masked_score: float
    _returned: set[str] = field(default_factory=set)

    @property
    def tokens(self) -> int:
        return self.shape.tokens

    def without_padding(self, x: Value, rank: int) -> Value:
        if self.tokens == 1:
            return x
        builder, places = self.builder, np.arange(self.tokens).reshape(1, -1, *[1] * (rank - 2))
        real = builder.op("Less", builder.constant(places, np.int32), self._count())
        return builder.op("Multiply", x, builder.convert(real, "f32"))

    def last_real_rows(self, window: Value, count: int) -> Value:
        builder = self.builder
        if self.tokens == 1:
            return builder.slice(window, 1, 1, count + 1)
        rows = builder.op("Add", builder.constant(np.arange(count), np.int32), self._count())
        return builder.op("Gather", window, rows, builder.constant(1), batch_dims=0)

    def read_state(self, node: Node, shape: Sequence[int]) -> Value:
        [state] = self.interface.states_in(node.attrs["slot"])
        return self.builder.input(self.interface.name("state_in", state), "f32", (1, *shape))

    def write_state(self, node: Node, value: Value) -> None:
        [state] = self.interface.states_in(node.attrs["slot"])
        name, shape = self.interface.name("state_out", state), self.builder.constant(state.tensor_shape(0))
        self.builder.output(name, self.builder.op("Reshape", value, shape, name=name, special_zero=False))

    def _count(self) -> Value:
        return self.builder.input(self.interface.name("count"), "i32", [1])

    def positions(self) -> Value:
        name = self.interface.name("positions")
        return self.builder.unsqueeze(self.builder.input(name, "i32", [self.shape.tokens]), 0)

    def attend(self, node: Node, query: Value, key: Value, value: Value) -> Value:
        """Returns attention over the KV cache and the step's own tokens, without copying the cache.

        Each gets its own product, and only the scores are concatenated. Query heads that share a key head are stacked
        along the token axis, so the cache is not repeated for them.
        """
        builder, states = self.builder, self.interface.states_in(node.attrs["slot"])
        tokens, cache = self.shape.tokens, states[0].slots(self.shape.cache)
        heads, shared_heads = node.shape[0], node.inputs[1].shape[0]
        (past_key, key), (past_value, value) = map(self._exchange, states, (key, value))

        def stacked(x: Value) -> Value:
            return builder.reshape(x, 1, shared_heads, heads // shared_heads * tokens, -1)

        def unstacked(x: Value) -> Value:
            return builder.reshape(x, 1, heads, tokens, -1)

        # Scaling the query, not the product, keeps the product inside float16's range.
        query = stacked(builder.op("Multiply", query, builder.scalar(node.attrs["scale"])))
        # Each part is masked before they are joined: the NPU's compiler fails on one mask added to several layers'
        # joined scores.
        masks = builder.split(self._bias(node, states[0]), 3, [cache, tokens])
        scores = [
            masked(builder, node, unstacked(builder.matmul(query, keys, transpose_b=True)), mask)
            for keys, mask in zip((past_key, key), masks, strict=True)
        ]
        if "sinks" in node.weights:
            sinks = by_head(builder, self.files, node.weights["sinks"])
            scores.append(builder.op("Broadcast", sinks, builder.constant([1, heads, tokens, 1]), mode="numpy"))
        shares = stacked(builder.op("Softmax", builder.concat(scores, 3), axis=3))
        on_past, on_step, *_ = builder.split(shares, 3, [cache, tokens, 1][: len(scores)])
        # The same product, but as a MatMul of one row by one row the NPU's compiler fuses it, and then fails.
        single = tokens == 1 and heads == shared_heads
        from_step = builder.op("Multiply", on_step, value) if single else builder.matmul(on_step, value)
        from_past = builder.matmul(on_past, past_value, transpose_b=states[1].transposed)
        return unstacked(builder.op("Add", from_past, from_step))

    def _exchange(self, state: State, new: Value) -> tuple[Value, Value]:
        """Declares the state's input and output. Returns the cached part and the step's own, in float32."""
        builder, element_type = self.builder, ELEMENT_TYPES[state.dtype]
        past = builder.input(self.interface.name("state_in", state), element_type, state.tensor_shape(self.shape.cache))
        stored = new
        if element_type == "i8":
            steps = builder.op(
                "Round", builder.op("Multiply", new, builder.scalar(1 / state.scale)), mode="half_to_even"
            )
            stored = builder.op("Clamp", steps, min=-127, max=127)
            # The step's own tokens are rounded too, so that a reply does not depend on where the steps end.
            past, new = (
                builder.op("Multiply", x, builder.scalar(state.scale)) for x in (builder.convert(past, "f32"), stored)
            )
        elif element_type != "f32":
            past = builder.convert(past, "f32")
        if state.name not in self._returned:
            self._returned.add(state.name)
            stored = stored if element_type == "f32" else builder.convert(stored, element_type)
            # The output gets a Reshape of its own to name, because `stored` may be another output too.
            name, (heads, size) = self.interface.name("state_out", state), state.shape
            tokens = self.shape.tokens
            shape = builder.constant([1, heads, size, tokens] if state.transposed else [1, heads, tokens, size])
            if state.transposed and tokens > 1:
                stored = builder.transpose(stored, 0, 1, 3, 2)
            builder.output(name, builder.op("Reshape", stored, shape, name=name, special_zero=False))
        return past, new

    def _bias(self, node: Node, state: State) -> Value:
        """Returns what is added to the scores: the mask, and ALiBi."""
        builder, shape = self.builder, (self.shape.tokens, state.slots(self.shape.cache) + self.shape.tokens)
        visible = builder.unsqueeze(builder.input(self.interface.name("mask", state), "f32", shape), 0, 1)
        mask = builder.op(
            "Multiply", builder.op("Subtract", builder.scalar(1), visible), builder.scalar(self.masked_score)
        )
        if "slopes" not in node.weights:
            return mask
        distances = builder.unsqueeze(builder.input(self.interface.name("distances", state), "f32", shape), 0, 1)
        slopes = by_head(builder, self.files, node.weights["slopes"])
        return builder.op("Subtract", mask, builder.op("Multiply", distances, slopes))
