"""The whole model with free sizes and its cache as state, in the form that OpenVINO's LLM optimizations look for."""

from __future__ import annotations

from llmc.compiler.ir import Node, Program
from llmc.targets.openvino.attention import probabilities
from llmc.targets.openvino.builder import FREE, IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.openvino.rules import RULES
from llmc.targets.weight_files import WeightFiles


def pageable(program: Program) -> bool:
    """Whether OpenVINO's rewrite to paged attention is right for the model. It replaces the mask by a causal one."""
    return all(
        not node.attrs["window"] and not node.attrs["softcap"] and all(part.shape[1] % 16 == 0 for part in node.inputs)
        for node in program.find("attention")
    )


def flexible_graph(program: Program, masked_score: float, builder: IrBuilder, files: WeightFiles) -> None:
    """For one sequence. Logits start at the row that the input `first_kept` gives."""
    cache = StateCache(builder, masked_score)
    lowering, x = Lowering(RULES, builder, files, cache), cache.ids
    first_kept = builder.input("first_kept", "i64", [1])

    def kept_rows(x: Value, size: int) -> Value:
        rows = builder.reshape(x, 1, -1, size)  # paged attention has the tokens on axis 0
        end_step_axis = (builder.constant([item]) for item in (2**31 - 1, 1, 1))
        return builder.op("Slice", rows, first_kept, *end_step_axis)

    body = [stage for stage in program.stages if stage.role != "head"]
    for stage in body:
        x = lowering.run(stage.graph, x, kept_rows if stage is body[-1] else None)
    slices = [lowering.run(stage.graph, x) for stage in program.with_role("head")]
    builder.output("logits", builder.concat(slices, 2))


class StateCache:
    def __init__(self, builder: IrBuilder, masked_score: float) -> None:
        self.builder = builder
        self.masked_score = masked_score
        self.ids, self.live, self._positions = (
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

    def own_slots(self, x: Value) -> Value:
        """The columns of [batch, slots] that belong to the step's tokens: the last ones."""
        builder = self.builder
        slots, one = builder.size(self.live, 1), builder.constant([1])
        return builder.op("Slice", x, builder.op("Subtract", slots, builder.size(self.ids, 1)), slots, one, one)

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
        """Additive, [batch, 1, tokens, slots]."""
        builder = self.builder
        # Counting live slots gives each its position, wherever padding or forgotten tokens lie.
        counts = builder.op("CumSum", self.live, builder.constant(1), exclusive=False, reverse=False)
        of_query, of_key = builder.unsqueeze(self.own_slots(counts), 1, 3), builder.unsqueeze(counts, 1, 2)
        live = builder.op("Greater", builder.unsqueeze(self.live, 1, 2), builder.constant(0))
        visible = builder.op("LogicalAnd", live, builder.op("LessEqual", of_key, of_query))
        if window:
            oldest = builder.op("Subtract", of_query, builder.constant(window))
            visible = builder.op("LogicalAnd", visible, builder.op("Greater", of_key, oldest))
        return builder.op("Select", visible, builder.scalar(0), builder.scalar(self.masked_score))
