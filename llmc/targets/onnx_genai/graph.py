"""The whole model as one graph with the ports that onnxruntime-genai expects. Batches are padded on the right."""

from collections.abc import Sequence

import numpy as np

from llmc.bundle.ports import Interface, PortEntry
from llmc.bundle.state import State
from llmc.compiler.ir import Program
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.onnx.graphs import lower_body, lower_head
from llmc.targets.onnx.kv_cache import KvCache
from llmc.targets.onnx.lowering import Lowering
from llmc.targets.onnx.rules import RULES
from llmc.targets.weight_files import WeightFiles


def decoder_interface(whole: Interface) -> Interface:
    """Returns an interface with the same states, under the port names that onnxruntime-genai expects."""
    inputs, outputs = [PortEntry("input_ids", "ids")], [PortEntry("logits", "logits")]
    for slot in dict.fromkeys(state.slot for state in whole.states):
        for part, state in zip(("key", "value"), whole.states_in(slot), strict=True):
            inputs.append(PortEntry(f"past_key_values.{slot}.{part}", "state_in", state.name))
            outputs.append(PortEntry(f"present.{slot}.{part}", "state_out", state.name))
    return Interface(inputs, outputs, whole.states)


class _PaddedBatch(KvCache):
    """The KV cache of a right-padded batch. Each sequence's length comes from the attention mask."""

    def __init__(self, builder: OnnxBuilder, interface: Interface, ids: str, mask: str) -> None:
        super().__init__(builder, interface)
        op, constant = builder.op, builder.constant
        self._tokens, self._total = (op("Gather", op("Shape", value), constant(1)) for value in (ids, mask))
        self.live = op("ReduceSum", op("Min", mask, constant(1)), constant([1]))  # [batch, 1]
        self.start = op("Max", op("Sub", self.live, self._tokens), constant(0))

    def positions(self) -> str:
        op, constant = self.builder.op, self.builder.constant
        return op("Add", self.start, op("Range", constant(0), self._tokens, constant(1)))

    def slots(self, state: State) -> str:
        return self.builder.cast(self.positions(), np.int32)

    def lengths(self, state: State) -> tuple[str, str]:
        builder = self.builder
        last = builder.reshape(builder.op("Sub", self.live, builder.constant(1)), -1)
        return builder.cast(last, np.int32), builder.cast(self._total, np.int32)

    def _shape(self, state: State, role: str) -> Sequence[int | str]:
        heads, size = state.shape
        return "batch", heads, role, size


def decoder_graph(program: Program, interface: Interface, files: WeightFiles, int8_activations: bool) -> OnnxBuilder:
    """Builds the graph, which returns the logits of the last K tokens, where K is the mask's largest value.

    The stock runtime's mask makes K 1. llmc's engine passes a larger value to get more rows.
    """
    builder = OnnxBuilder("model")
    op, constant = builder.op, builder.constant
    ids = builder.input(interface.main_input, np.int64, ["batch", "tokens"])
    mask = builder.input("attention_mask", np.int64, ["batch", "total"])
    cache = _PaddedBatch(builder, interface, ids, mask)
    lowering = Lowering(RULES, builder, files, int8_activations, cache)
    kept = op("ReduceMax", mask, keepdims=0)
    rows = op("Add", op("Sub", cache.live, cache.start), op("Range", op("Neg", kept), constant(0), constant(1)))
    indices = op("Unsqueeze", rows, constant([2]))
    last = lower_body(lowering, program, ids, lambda x, _size: op("GatherND", x, indices, batch_dims=1))
    vocabulary = sum(stage.graph.output.size for stage in program.with_role("head"))
    logits = builder.output("logits", np.float32, ["batch", 1, vocabulary])
    builder.node("Identity", [lower_head(lowering, program, last)], [logits])
    return builder
