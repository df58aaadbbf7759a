"""The whole model as one graph with the ports that onnxruntime-genai expects. Batches are padded on the right."""

from collections.abc import Sequence

import numpy as np

from llmc.bundle.ports import Interface, PortEntry
from llmc.bundle.state import State
from llmc.compiler.ir import Program
from llmc.errors import UnsupportedError
from llmc.targets.onnx.builder import OnnxBuilder
from llmc.targets.onnx.graphs import lower_body, lower_head
from llmc.targets.onnx.kv_cache import KvCache
from llmc.targets.onnx.lowering import Lowering
from llmc.targets.onnx.rules import RULES
from llmc.targets.weight_files import WeightFiles

_NO_SLOT = 2**16  # of the states that no op uses


def decoder_interface(whole: Interface) -> Interface:
    """Returns an interface with the same states, under the port names that onnxruntime-genai expects."""
    inputs, outputs = [PortEntry("input_ids", "ids")], [PortEntry("logits", "logits")]
    inputs += [port for port in whole.inputs if port.role == "adapter"]
    caches = [state for state in whole.states if state.kind != "recurrent"]
    layers = [
        ("past_key_values", ("key", "value"), list(zip(caches[::2], caches[1::2], strict=True))),
        ("past", ("conv", "recurrent"), _recurrent_pairs(whole)),
    ]
    for prefix, parts, pairs in layers:
        for number, pair in enumerate(pairs):
            for part, state in zip(parts, pair, strict=True):
                inputs.append(PortEntry(f"{prefix}.{number}.{part}", "state_in", state.name))
                outputs.append(PortEntry(f"present.{number}.{part}", "state_out", state.name))
    return Interface(inputs, outputs, [state for _, _, pairs in layers for pair in pairs for state in pair])


def _recurrent_pairs(whole: Interface) -> list[tuple[State, State]]:
    """Returns the states in pairs of a convolution's and a recurrence's, as the stock runtime allocates them.

    Where one kind runs out, as in LFM2, its place is taken by a state that no op uses.
    """
    recurrent = [state for state in whole.states if state.kind == "recurrent"]
    kinds = {rank: [state for state in recurrent if len(state.shape) == rank] for rank in (2, 3)}
    count = max(map(len, kinds.values()))
    for rank, states in kinds.items():
        if len({tuple(state.shape) for state in states}) > 1:
            raise UnsupportedError(
                "onnxruntime-genai needs one state shape for all convolutions and one for all recurrences, and this "
                "model's differ. Use -t onnx."
            )
        shape = states[0].shape if states else [1] * rank
        states += [
            State(f"unused_{rank}_{n}", "recurrent", _NO_SLOT, shape, "float32") for n in range(len(states), count)
        ]
    return list(zip(*kinds.values(), strict=True))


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

    def zeroed_padding(self, x: str) -> str:
        real = self.builder.cast(self.builder.op("Less", self.positions(), self.live), np.float32)
        return self.builder.op("Mul", x, self.builder.op("Unsqueeze", real, self.builder.constant([2])))

    def convolution_ports(self, state: State, x: str) -> tuple[str, str]:
        """Keeps each sequence's last real rows. The kernel gets a copy of the state, which is overwritten in place."""
        builder, (past, present), rows = self.builder, self.ports(state), state.shape[0]
        window = builder.op("Concat", past, x, axis=1)
        real = builder.op("Unsqueeze", builder.op("Sub", self.live, self.start), builder.constant([2]))
        kept = builder.op("Add", real, builder.constant(np.arange(rows)[:, None]))
        builder.node("GatherND", [window, kept], [present], batch_dims=1)
        return builder.slice(window, 1, 0, rows), builder.fresh_name()

    def _shape(self, state: State, role: str) -> Sequence[int | str]:
        if state.kind == "recurrent":
            return "batch", *state.shape
        heads, size = state.shape
        return "batch", heads, role, size


def decoder_graph(
    program: Program, interface: Interface, files: WeightFiles, int8_activations: bool, all_logits: bool
) -> OnnxBuilder:
    """Builds the graph, which returns the logits of the last K tokens, where K is the mask's largest value.

    The stock runtime's mask makes K 1. llmc's engine passes a larger value to get more rows.
    With `all_logits`, the graph returns every token's instead.
    """
    builder = OnnxBuilder("model")
    op, constant = builder.op, builder.constant
    ids = builder.input(interface.main_input, np.int64, ["batch", "tokens"])
    mask = builder.input("attention_mask", np.int64, ["batch", "total"])
    cache = _PaddedBatch(builder, interface, ids, mask)
    lowering = Lowering(RULES, builder, files, int8_activations, cache)
    if all_logits:
        last = lower_body(lowering, program, ids)
    else:
        kept = op("ReduceMax", mask, keepdims=0)
        rows = op("Add", op("Sub", cache.live, cache.start), op("Range", op("Neg", kept), constant(0), constant(1)))
        indices = op("Unsqueeze", rows, constant([2]))
        last = lower_body(lowering, program, ids, lambda x, _size: op("GatherND", x, indices, batch_dims=1))
    for past, present in map(cache.ports, interface.states_in(_NO_SLOT)):
        builder.node("Identity", [past], [present])
    vocabulary = program.vocabulary
    logits = builder.output("logits", np.float32, ["batch", "tokens" if all_logits else 1, vocabulary])
    builder.node("Identity", [lower_head(lowering, program, last)], [logits])
    return builder
