"""The one graph that `LLMPipeline` loads."""

from __future__ import annotations

from dataclasses import dataclass

from llmc.bundle.ports import Interface
from llmc.compiler.adapters import updates_of
from llmc.compiler.ir import Node, Program, nodes_needed
from llmc.targets.openvino import matrices
from llmc.targets.openvino.arithmetic import MASKED_IN_FLOAT16
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.openvino.lowering import Lowering
from llmc.targets.openvino.rules import RULES
from llmc.targets.openvino.stateful_graph import StateCache, pageable
from llmc.targets.openvino_genai.adapters import labelled_product
from llmc.targets.weight_files import WeightFiles

_CERTAIN_LOGIT = 10_000.0  # wins at any temperature, and fits in float16


@dataclass(frozen=True)
class Limit:
    """From position `context` on, the graph predicts `stop_token`."""

    context: int
    stop_token: int


def allows_paging(program: Program) -> bool:
    """The pipeline's paged backend caches prefixes by their tokens alone, so adapters would read each other's KV."""
    return pageable(program) and not updates_of(program)


def pipeline_graph(
    program: Program, interface: Interface, limit: Limit | None, builder: IrBuilder, files: WeightFiles
) -> None:
    """Writes a graph that returns every row of logits. The pipeline itself drops the rows that it does not need."""
    cache = StateCache(builder, files, interface, MASKED_IN_FLOAT16)
    ids = cache.ids
    if not allows_paging(program):
        # The pipeline tries paged attention first, which would silently drop a sliding window. It falls back on this
        # graph as it is when something besides attention reads the mask: here, to zero the ids of padding.
        ids = builder.op("Multiply", ids, cache.own_slots(cache.live))
    if limit:
        builder.output("logits", _limited_logits(program, limit, cache, ids))
    else:
        rules = RULES | {"linear": _linear}
        builder.output("logits", Lowering(rules, builder, files, cache).run(program.graph, ids))


def _linear(lowering: Lowering, node: Node) -> Value:
    return matrices.linear(lowering, node, labelled_product)


def _limited_logits(program: Program, limit: Limit, cache: StateCache, ids: Value) -> Value:
    """Returns logits that force the stop token past the limit, where `max_new_tokens` would let the pipeline go on.

    The pipeline drops rows just before the head's product, so the positions no longer line up with the logits. The
    product itself carries the signal: its input is zeroed past the limit, and a row of zeros selects the stop token.
    """
    builder, graph = cache.builder, program.graph
    head, last = graph.find("linear")[-1], builder.constant(limit.context - 1)
    inside = builder.unsqueeze(builder.convert(builder.op("LessEqual", cache.position_ids, last), "f32"), 2)
    cache.position_ids = builder.op("Minimum", cache.position_ids, last)  # the position tables end there

    def head_product(lowering: Lowering) -> Value:
        return labelled_product(lowering, head, builder.op("Multiply", lowering.value(head.inputs[0]), inside))

    def linear(lowering: Lowering, node: Node) -> Value:
        if node is not head:
            return _linear(lowering, node)
        return matrices.biased(lowering, head, head_product(lowering))

    lowering = Lowering(RULES | {"linear": linear}, builder, cache.files, cache)
    logits, product = lowering.run(graph, ids), head_product(lowering)
    largest = builder.op("ReduceMax", builder.op("Abs", product), builder.constant([2]), keep_dims=True)
    past = builder.convert(builder.op("Equal", largest, builder.scalar(0)), "f32")
    before, after = (builder.constant([0, 0, n]) for n in (limit.stop_token, head.size - 1 - limit.stop_token))
    stop = builder.op(
        "Pad", builder.op("Multiply", past, builder.scalar(_CERTAIN_LOGIT)), before, after, pad_mode="constant"
    )
    # The pipeline finds the product only as the first input of the last op, so a bias or a soft cap joins the second.
    # A scaled product is left as it is: it is larger than the logits, and subtracting it would cost precision.
    after_head = {node.op for node in nodes_needed([graph.output], [head])}
    if logits != product and (not after_head or "tanh" in after_head):
        return builder.op("Add", product, builder.op("Add", builder.op("Subtract", logits, product), stop))
    return builder.op("Add", logits, stop)
