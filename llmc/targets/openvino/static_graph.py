"""The static graphs: the cache comes in, and the step's new keys and values go out."""

from __future__ import annotations

from dataclasses import dataclass

from llmc.compiler.ir import Node, Stage
from llmc.shapes import Shape
from llmc.targets.openvino.attention import masked
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.openvino.rules import RULES
from llmc.targets.weight_files import WeightFiles


def static_graph(
    stage: Stage, shape: Shape, masked_score: float, builder: IrBuilder, files: WeightFiles, cache_type: str = "f32"
) -> None:
    width = stage.graph.input.shape
    x = builder.input(*(("hidden", "f32") if width else ("ids", "i32")), (shape.tokens, *width))
    lowering = Lowering(
        RULES, builder, files, _ReturnedCache(builder, shape, masked_score, cache_type), shape.tokens > 1
    )
    y = builder.reshape(lowering.run(stage.graph, builder.unsqueeze(x, 0)), shape.tokens, stage.graph.output.size)
    # Tensors need distinct names, so the engine presents `hidden_out` as `hidden`.
    builder.output("logits" if stage.role == "head" else "hidden_out", y)


@dataclass(frozen=True)
class _ReturnedCache:
    builder: IrBuilder
    shape: Shape
    masked_score: float
    element_type: str

    def positions(self) -> Value:
        return self.builder.unsqueeze(self.builder.input("positions", "i32", [self.shape.tokens]), 0)

    def attend(self, node: Node, query: Value, key: Value, value: Value) -> Value:
        """The cache and the step are multiplied apart and their scores joined, so the cache is never copied.

        Query heads that share a key head are stacked along the token axis, so it is never repeated either.
        """
        builder, tokens, cache = self.builder, self.shape.tokens, self.shape.cache
        heads, shared_heads = node.shape[0], node.inputs[1].shape[0]
        past_key, past_value = self._exchange(node, "key", key), self._exchange(node, "value", value)

        def stacked(x: Value) -> Value:
            return builder.reshape(x, 1, shared_heads, heads // shared_heads * tokens, -1)

        def unstacked(x: Value) -> Value:
            return builder.reshape(x, 1, heads, tokens, -1)

        # Scaling the query, not the product, keeps the product inside float16's range.
        query = stacked(builder.op("Multiply", query, builder.scalar(node.attrs["scale"])))
        # Each part is masked before they are joined: the NPU's compiler fails on one mask added to several layers'
        # joined scores.
        masks = builder.split(self._mask(node.attrs["window"]), 3, [cache, tokens])
        scores = [
            masked(builder, node, unstacked(builder.matmul(query, keys, transpose_b=True)), mask)
            for keys, mask in zip((past_key, key), masks, strict=True)
        ]
        shares = stacked(builder.op("Softmax", builder.concat(scores, 3), axis=3))
        on_past, on_step = builder.split(shares, 3, [cache, tokens])
        # The same product, but as a MatMul of one row by one row the NPU's compiler fuses it, and then fails.
        single = tokens == 1 and heads == shared_heads
        from_step = builder.op("Multiply", on_step, value) if single else builder.matmul(on_step, value)
        return unstacked(builder.op("Add", builder.matmul(on_past, past_value), from_step))

    def _exchange(self, node: Node, role: str, new: Value) -> Value:
        builder, slot = self.builder, node.attrs["slot"]
        heads, size = node.inputs[1 if role == "key" else 2].shape
        # A layer of its own carries the name: `new` may be another layer's output too.
        shape = builder.constant([1, heads, self.shape.tokens, size])
        name = f"new_{role}_{slot}"
        past = builder.input(f"past_{role}_{slot}", self.element_type, (1, heads, self.shape.cache, size))
        if self.element_type != "f32":
            past, new = builder.convert(past, "f32"), builder.convert(new, self.element_type)
        builder.output(name, builder.op("Reshape", new, shape, name=name, special_zero=False))
        return past

    def _mask(self, window: int) -> Value:
        builder, shape = self.builder, (self.shape.tokens, self.shape.cache + self.shape.tokens)
        visible = builder.unsqueeze(builder.input(f"mask_{window}" if window else "mask", "f32", shape), 0, 1)
        hidden = builder.op("Subtract", builder.scalar(1), visible)
        return builder.op("Multiply", hidden, builder.scalar(self.masked_score))
