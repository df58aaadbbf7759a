"""A program's logits in the reference interpreter."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir import Graph, Program
from llmc.compiler.progress import Advance
from llmc.compiler.structure import slice_head, split_sections
from llmc.verification.comparison import Logits


def body_and_head(program: Program) -> tuple[list[Graph], list[Graph]]:
    """The graphs that run in turn, and the slices of the head, whether or not the program is cut into stages."""
    if heads := program.with_role("head"):
        return [stage.graph for stage in program.stages if stage.role != "head"], [stage.graph for stage in heads]
    *body, head = split_sections(program.graph).all
    return body, [head]


def interpret(program: Program, ids: Tensor, advance: Advance = lambda _: None) -> Logits:
    """For one sequence. `advance` gets shares that add up to 1."""
    body, heads = body_and_head(program)
    x = ids
    for graph in body:
        x = run_graph(graph, x)
        advance(1 / len(body))
    return head_logits(heads, x)


def head_logits(heads: Sequence[Graph], final: Tensor) -> Logits:
    return Logits(final, sum(head.output.size for head in heads), partial(_run_head, heads))


def _run_head(heads: Sequence[Graph], final: Tensor, start: int, stop: int) -> Tensor:
    parts, offset = [], 0
    for head in heads:
        first, last = max(start - offset, 0), min(stop - offset, head.output.size)
        if first < last:
            parts.append(run_graph(slice_head(head, first, last), final))
        offset += head.output.size
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
