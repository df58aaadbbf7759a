"""Runs a program in the reference interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from llmc.compiler.interpreter import Batch, run_graph
from llmc.compiler.ir import Graph, Node, Program
from llmc.compiler.progress import Advance
from llmc.compiler.structure import slice_head, split_sections
from llmc.compiler.weights import AdaptedWeight, QuantizedWeight, Weight, origin
from llmc.verification.comparison import Logits
from llmc.verification.late_positions import Skip, run_with_skip
from llmc.verification.near_ties import Routing


class _Int8Batch(Batch):
    """Rounds the input of each quantized matmul to 8 bits, with one scale per `block` values."""

    def __init__(self, tokens: int, block: int) -> None:
        super().__init__([tokens])
        self._block = block

    def project(self, x: Tensor, weight: Weight) -> Tensor:
        whole = origin(weight)[0]
        if isinstance(whole.base if isinstance(whole, AdaptedWeight) else weight, QuantizedWeight):
            x = torch.cat([_rounded(part) for part in x.split(self._block, -1)], -1)
        return super().project(x, weight)


def _rounded(x: Tensor) -> Tensor:
    scale = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return (x / scale).round() * scale


def run(
    graph: Graph, x: Tensor, int8_block: int = 0, skip: Skip | None = None, routing: Routing | None = None
) -> Tensor:
    """Returns the graph's output. With `int8_block`, it imitates an engine whose activations have 8 bits."""
    batch = _Int8Batch(len(x), int8_block) if int8_block else Batch([len(x)])
    observe = routing.observer(graph, x) if routing else None
    return run_with_skip(graph, x, batch, skip, observe) if skip else run_graph(graph, x, batch, observe)


def run_in_int16(graph: Graph, x: Tensor, skip: Skip, headroom: float) -> Tensor:
    """Returns the graph's output, with every value rounded to a 16-bit grid over `headroom` times its range."""

    def rounded(node: Node, value: Tensor) -> Tensor | None:
        peak = max(-node.range.low, node.range.high) if node.range and node.dtype == "float" else 0
        return (value / (step := headroom * peak / 32767)).round() * step if peak else None

    return run_with_skip(graph, x, Batch([len(x)]), skip, rounded)


def body_and_head(program: Program) -> tuple[list[Graph], list[Graph]]:
    """Returns the graphs before the head in running order, and the head's slices. The program need not be staged."""
    if heads := program.with_role("head"):
        return [stage.graph for stage in program.stages if stage.role != "head"], [stage.graph for stage in heads]
    *body, head = split_sections(program.graph).all
    return body, [head]


def interpret(
    program: Program,
    ids: Tensor,
    advance: Advance = lambda _: None,
    int8_block: int = 0,
    routing: Routing | None = None,
) -> Logits:
    """Returns the interpreter's logits for one sequence. `advance` gets fractions that add up to 1."""
    body, heads = body_and_head(program)
    x = ids
    for graph in body:
        x = run(graph, x, int8_block, routing=routing)
        advance(1 / len(body))
    return head_logits(heads, x, int8_block)


def head_logits(heads: Sequence[Graph], final: Tensor, int8_block: int = 0) -> Logits:
    return Logits(final, sum(head.output.size for head in heads), partial(_run_head, heads, int8_block))


def _run_head(heads: Sequence[Graph], int8_block: int, final: Tensor, start: int, stop: int) -> Tensor:
    parts, offset = [], 0
    for head in heads:
        first, last = max(start - offset, 0), min(stop - offset, head.output.size)
        if first < last:
            parts.append(run(slice_head(head, first, last), final, int8_block))
        offset += head.output.size
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
