"""Lowers the whole model to `forward(tokens, start_pos)`, with a dynamic token count and the KV cache inside."""

from __future__ import annotations

from collections.abc import Callable

import torch

from llmc.bundle.ports import Interface
from llmc.compiler.ir import Graph, Node, nodes_needed
from llmc.compiler.weights import ArrayWeight, QuantizedWeight, Weight
from llmc.shapes import Shape
from llmc.targets.executorch import rules, values
from llmc.targets.executorch.form import Form
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.values import Dims, Method, Value, binary, concat, narrow, view
from llmc.targets.executorch_llm.arrays import Array, StoredConstants, matrix_array, stored

# Stands for the token count in every shape. It is a prime larger than any real size, so a size is dynamic if and only
# if it is a multiple of this, and the rules for static shapes serve unchanged.
TOKENS = 2**31 - 1
CACHE = "cache"  # the op of a tensor that outlives a call
UPDATE_CACHE = "llama.update_cache.default"  # its result is the cache that it was given
_MASKED = 1e20


def is_dynamic(size: int) -> bool:
    return size % TOKENS == 0


def upper_bound(shape: Dims, step: int) -> list[int]:
    """Returns the shape at `step` tokens."""
    return [size // TOKENS * step if is_dynamic(size) else size for size in shape]


class DynamicLowering(Lowering):
    def __init__(self, context: int) -> None:
        super().__init__(Shape(TOKENS, context), Interface(), Form("xnnpack", "float"), StoredConstants())
        tokens, start_pos = self.input("tokens", (1, TOKENS), torch.int64), self.input("start_pos", (1,), torch.int64)
        self.ids = view(tokens, TOKENS)
        self.start = _integer("aten._local_scalar_dense.default", start_pos)
        end = _integer("executorch_prim.add.Scalar", self.start, _integer("aten.sym_size.int", tokens, 1))
        self.positions = Value("aten.arange.start_step", (TOKENS,), torch.int64, (self.start, end, 1))
        self.caches: dict[int, list[Value]] = {}

    def at_positions(self, table: Weight) -> Value:
        flat = stored(Array(table, "floats", torch.float32), (table.rows, table.size // table.rows))
        return view(values.gather(flat, self.positions), TOKENS, *table.shape[1:])


def lower(graph: Graph, context: int) -> Method:
    """Returns the method. What follows the last attention is computed for the last token alone."""
    lowering = DynamicLowering(context)
    for_all_tokens = set(nodes_needed([node for node in graph if node.states or node.traits.position_tables], ()))
    lowered: dict[Node, Value] = {graph.input: lowering.ids}
    for node in graph:
        if node not in lowered:
            inputs = [lowered[item] for item in node.inputs]
            if node not in for_all_tokens:
                inputs = [lowering.once(_last_token, value) for value in inputs]
            lowered[node] = RULES[node.op](lowering, node, *inputs)
    return Method(list(lowering.inputs.values()), [lowered[graph.output]])


def _integer(op: str, *args: object) -> Value:
    """A value of rank 0 is a plain integer, and no tensor."""
    return Value(op, (), torch.int64, args)


def _last_token(x: Value) -> Value:
    if not is_dynamic(x.shape[0]):
        return x
    return Value("aten.select_copy.int", (1, *x.shape[1:]), x.dtype, (view(x, TOKENS, 1, *x.shape[1:]), 0, -1))


def _attention(lowering: DynamicLowering, node: Node, query: Value, key: Value, value: Value) -> Value:
    slot, window = node.attrs["slot"], node.attrs["window"]
    if slot not in lowering.caches:
        lowering.caches[slot] = [_updated_cache(lowering, new) for new in (key, value)]
    mask = lowering.once(_window_mask, lowering, window) if window else None
    batch, dropout, is_causal = view(query, 1, *query.shape), 0.0, mask is None
    args = (batch, *lowering.caches[slot], lowering.start, mask, dropout, is_causal, float(node.attrs["scale"]))
    return view(Value("llama.custom_sdpa.default", batch.shape, args=args), *query.shape)


def _updated_cache(lowering: DynamicLowering, new: Value) -> Value:
    cache = Value(CACHE, (1, lowering.shape.cache, *new.shape[1:]))
    return Value(UPDATE_CACHE, cache.shape, args=(view(new, 1, *new.shape), cache, lowering.start))


def _window_mask(lowering: DynamicLowering, window: int) -> Value:
    """Returns [tokens, cache slots]: 0 where a token may look, and very negative elsewhere."""
    slots = lowering.constants.floats(ArrayWeight(torch.arange(lowering.shape.cache)))
    distance = binary("sub", view(values.converted(lowering.positions, torch.float32), TOKENS, 1), slots)
    room = binary("sub", values.constant(torch.tensor([window - 1.0])), distance)
    return binary("mul", binary("minimum.default", binary("minimum.default", distance, room), 0.0), _MASKED)


def _linear(lowering: Lowering, node: Node, x: Value) -> Value:
    weight = node.weight
    rows, columns = view(x, -1, weight.shape[1]), weight.shape[1]
    if weight.bits == 4 and columns % 2:  # XNNPACK gives wrong results for 4-bit rows of odd width
        rows, columns = concat([rows, narrow(rows, 1, 0, 1)], 1), columns + 1
    bias = [lowering.constants.floats(node.weights["bias"])] if "bias" in node.weights else []
    product = values.linear(rows, stored(matrix_array(weight), (weight.rows, columns)), *bias)
    return view(product, *x.shape[:-1], weight.rows)


def _embedding(_lowering: Lowering, node: Node, ids: Value) -> Value:
    """It reads the same bytes as a matrix product does, so a tied table is stored once."""
    table, (tokens,) = node.weight, ids.shape
    matrix, width = stored(matrix_array(table)), table.shape[1]
    if not isinstance(table, QuantizedWeight):
        return values.converted(values.gather(matrix, ids), torch.float32)
    args = (matrix, stored(Array(table, "scales", torch.float32)), None, table.grid.lowest, table.grid.highest, ids)
    if table.bits == 8:
        return Value("quantized_decomposed.embedding_byte.default", (tokens, width), args=args)
    # This kernel takes the halves of a byte in the other order than XNNPACK, so each pair is swapped back.
    swapped = Value("quantized_decomposed.embedding_4bit.default", (tokens, width + width % 2), args=args)
    pairs = view(swapped, tokens, -1, 2)
    return narrow(view(concat([narrow(pairs, 2, 1, 2), narrow(pairs, 2, 0, 1)], 2), tokens, -1), 1, 0, width)


RULES: dict[str, Callable[..., Value]] = rules.RULES | {
    "attention": _attention,
    "linear": _linear,
    "embedding": _embedding,
}
