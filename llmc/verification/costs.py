"""Predicts the memory that the closing check adds to the exporter's, and decides what it can afford to run."""

from __future__ import annotations

from collections.abc import Sequence

from llmc.compiler.adapters import updates_of
from llmc.compiler.ir import Graph, Node, Program, Stage
from llmc.compiler.structure import chain
from llmc.shapes import Shape
from llmc.targets.tables import large_tables, mapped_bytes
from llmc.units import MIB
from llmc.verification.interpreted import body_and_head
from llmc.verification.lowering import Lowered, checking_of, late_windows, probe_windows, whole_rows
from llmc.verification.probe import MOST_TOKENS

_FLOAT = 4
_FIXED = 48 * MIB  # the tokenizer, the model's modules, weight tiles and blocks of logits
_SMALL_VOCABULARY, _PER_TOKEN = 50_000, 600  # `_FIXED` covers a tokenizer of that size
_LIVE_ACTIVATIONS = 10  # including freed ones that the allocator retains
_TILE, _LIVE_TILES, _LIVE_COPIES = 2**22, 5, 3
_SCAN_BLOCK = 256
_SMALL_MODEL = 512 * MIB  # a model that fits in this is run whole, even if its stages would need less


def verification_memory(float_program: Program, lowered: Sequence[Lowered], room: int) -> int:
    """Returns the closing check's peak memory. `room` is what the budget and the machine leave for it."""
    needs = [_streaming_memory(float_program, max(probe_windows(item.target)[-1].end for item in lowered))]
    for item in lowered:
        if checking_of(item).runs:
            needs += [_static_memory(item), whole_memory(item) if runs_whole(item, room) else 0]
    return max(needs) + adapter_memory(float_program)


def adapter_memory(program: Program) -> int:
    """Returns what switching adapters takes: the old one's factors, the new one's, and a padded copy."""
    largest = sum(update.largest_rank * (update.inputs + update.outputs) for update in updates_of(program))
    return 3 * _FLOAT * largest


def runs_whole(item: Lowered, room: int) -> bool:
    """Returns whether the check runs the flexible graph, which can only be loaded whole."""
    entry = item.build.entry
    if not entry.flexible:
        return False
    needed, static = whole_memory(item), _static_memory(item)
    affordable = needed <= room
    return affordable if not entry.stages else needed <= static or (affordable and needed <= _SMALL_MODEL)


def whole_memory(item: Lowered) -> int:
    """Returns the memory to run the flexible graph, estimated as one chunk plus the embedding and the head."""
    (embedding, *layers), heads = body_and_head(item.program)
    widest = max(probe_windows(item.target), key=lambda window: window.count)
    body = Stage("body", "chunk", chain(layers), (Shape(widest.count, widest.shape.cache),))
    # An engine repacks integers, and may widen floats to float32 beside the file that it maps.
    tables = {table for table, tied in large_tables(item.program).items() if not tied}
    ends = sum(mapped_bytes(table, MOST_TOKENS) for table in tables) + sum(
        3 * weight.nbytes // 2 if weight.bits <= 8 else weight.nbytes + _FLOAT * weight.size
        for graph in (embedding, *heads)
        for weight in graph.weights
        if weight not in tables
    )
    logits = 2 * _FLOAT * min(widest.count, whole_rows(item)) * sum(head.output.size for head in heads)
    if streaming := item.target.streaming_memory(body):
        used = sum(state.elements(MOST_TOKENS) for node in body.graph for state in node.states)
        return _FIXED + streaming + _FLOAT * used + logits
    return _FIXED + item.target.engine_memory(body) + ends + _cache_memory(body.graph, item) + logits


def _static_memory(item: Lowered) -> int:
    if not item.build.entry.stages:
        return 0
    tokens = [*probe_windows(item.target), *late_windows(item.target)[0]][-1].end
    needs = {
        stage.name: item.target.engine_memory(stage)
        + _cache_memory(stage.graph, item)
        + _FLOAT * tokens * stage.graph.output.size
        for stage in item.program.stages
    }
    if (last := item.build.entry.stages[-1]).role == "chunk":  # it holds the head, and gives a whole step's logits
        heads, step = item.program.with_role("head"), max(graph.tokens for graph in last.graphs)
        logits = _FLOAT * (tokens + 2 * step) * sum(head.graph.output.size for head in heads)
        needs[last.name] += sum(head.weight_bytes for head in heads[1:]) + needs[heads[0].name] + logits
    # The sample reply holds the tokenizer while it runs each stage.
    vocabulary = sum(stage.graph.output.size for stage in item.program.with_role("head"))
    return _FIXED + _PER_TOKEN * max(vocabulary - _SMALL_VOCABULARY, 0) + max(needs.values())


def _streaming_memory(program: Program, tokens: int) -> int:
    """Returns the memory of transformers and the interpreter, which hold activations and one tile of a weight."""
    nodes = [node for graph in body_and_head(program)[0] for node in graph]
    widest = max(_working_elements(node, tokens) for node in nodes)
    # A matrix that was rotated or transposed is one tile, and is held beside its source.
    matrices = [weight for node in program.find() if node.traits.matrices for weight in node.matrices.values()]
    tiles = max(
        max(_LIVE_TILES * min(matrix.size, _TILE), _LIVE_COPIES * min(matrix.size, matrix.tile_rows * matrix.shape[1]))
        for matrix in matrices
    )
    return _FIXED + _FLOAT * (_LIVE_ACTIVATIONS * tokens * widest + tiles)


def _working_elements(node: Node, tokens: int) -> int:
    """Returns the largest value that computing the node takes, for one token."""
    if node.op == "linear_attention":  # transformers pads to whole blocks, and relates each block's tokens in pairs
        padded = -(-tokens // _SCAN_BLOCK) * _SCAN_BLOCK
        return max(node.shape[0] * _SCAN_BLOCK, node.size, node.inputs[3].size) * padded // tokens
    if node.traits.routed:
        return node.shape[-1] * node.inputs[1].size
    return node.shape[0] * tokens if node.op == "attention" else node.size


def _cache_memory(graph: Graph, item: Lowered) -> int:
    positions = sum({window.shape.cache for window in probe_windows(item.target)})
    return _FLOAT * sum(state.elements(positions) for node in graph for state in node.states)
