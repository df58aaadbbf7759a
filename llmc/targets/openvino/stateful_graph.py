"""The whole model with free sizes and its cache as state, in the form that OpenVINO's LLM optimizations look for."""

from __future__ import annotations

from llmc.compiler.ir import Node, Program
from llmc.targets.openvino.attention import probabilities
from llmc.targets.openvino.builder import FREE, IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.weight_files import WeightFiles


def stateful_graph(
    program: Program, masked_score: float, builder: IrBuilder, files: WeightFiles, *, cut_rows: bool = True
) -> None:
    """With `cut_rows` the head runs only from the row that the input `first_kept` gives."""
    cache = _StateCache(builder, masked_score)
    lowering, x = Lowering(builder, files, cache), cache.ids
    for stage in program.stages:
        if stage.role != "head":
            x = lowering.run(stage.graph, x)
    if cut_rows:
        bounds = (builder.constant([item]) for item in (2**31 - 1, 1, 1))
        x = builder.op("Slice", x, builder.input("first_kept", "i64", [1]), *bounds)
    slices = [lowering.run(stage.graph, x) for stage in program.with_role("head")]
    builder.output("logits", builder.concat(slices or [x], 2))


class _StateCache:
    def __init__(self, builder: IrBuilder, masked_score: float) -> None:
        self.builder = builder
        self.masked_score = masked_score
        self.ids, self._live, self._positions = (
            builder.input(name, "i64", (FREE, FREE)) for name in ("input_ids", "attention_mask", "position_ids")
        )
        self._beams = builder.input("beam_idx", "i32", [FREE])

    def positions(self) -> Value:
        return self._positions

    def attend(self, node: Node, query: Value, key: Value, value: Value) -> Value:
        builder, scale = self.builder, self.builder.scalar(node.attrs["scale"])
        keys, values = self._remembered(node, "key", key), self._remembered(node, "value", value)
        mask = self._mask(node.attrs["window"])
        if not node.attrs["softcap"]:
            return builder.op("ScaledDotProductAttention", query, keys, values, mask, scale, causal=False)
        scores = builder.matmul(builder.op("Multiply", query, scale), keys, transpose_b=True)
        return builder.matmul(probabilities(builder, node, scores, mask), values)

    def _remembered(self, node: Node, role: str, new: Value) -> Value:
        """Appends to a state, and gives all of it with a head for each query head. The plugins fuse all this away."""
        builder, slot = self.builder, node.attrs["slot"]
        heads, size = node.inputs[1 if role == "key" else 2].shape
        variable = f"past_key_values.{slot}.{role}present.{slot}.{role}"
        empty_shape = builder.concat([builder.size(self.ids, 0), *map(builder.constant, ([heads], [0], [size]))], 0)
        empty = builder.op("Broadcast", builder.scalar(0), empty_shape, name=variable, mode="numpy")
        shape = (FREE, heads, FREE, size)
        past = builder.op("ReadValue", empty, variable_id=variable, variable_type="f32", variable_shape=shape)
        present = builder.concat([builder.gather(past, self._beams), new], -2)
        builder.op("Assign", present, variable_id=variable)
        if heads == node.shape[0]:
            return present
        repeats = builder.constant([1, 1, node.shape[0] // heads, 1, 1])
        repeated = builder.op("Broadcast", builder.unsqueeze(present, 2), repeats, mode="bidirectional")
        return builder.reshape(repeated, 0, node.shape[0], -1, size)

    def _mask(self, window: int) -> Value:
        """Additive, [batch, 1, tokens, slots]. The step's tokens take the last slots of `attention_mask`."""
        builder = self.builder
        # Counting live slots gives each its position, wherever padding or forgotten tokens lie.
        counts = builder.op("CumSum", self._live, builder.constant(1), exclusive=False, reverse=False)
        slots = builder.size(self._live, 1)
        first = builder.op("Subtract", slots, builder.size(self.ids, 1))
        own = builder.op("Slice", counts, first, slots, builder.constant([1]), builder.constant([1]))
        of_query, of_key = builder.unsqueeze(own, 1, 3), builder.unsqueeze(counts, 1, 2)
        live = builder.op("Greater", builder.unsqueeze(self._live, 1, 2), builder.constant(0))
        visible = builder.op("LogicalAnd", live, builder.op("LessEqual", of_key, of_query))
        if window:
            oldest = builder.op("Subtract", of_query, builder.constant(window))
            visible = builder.op("LogicalAnd", visible, builder.op("Greater", of_key, oldest))
        return builder.op("Select", visible, builder.scalar(0), builder.scalar(self.masked_score))
