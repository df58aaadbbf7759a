"""The passes that turn one graph into the stages and shapes that a device runs."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

from llmc.compiler.ir import Graph, Node, Program, Stage
from llmc.compiler.ir.aliases import state_identities
from llmc.compiler.pipeline import Context, Pass
from llmc.compiler.structure import Sections, chain, crop_positions, even_ranges, slice_head, split_sections
from llmc.errors import InputError
from llmc.shapes import MAX_DRAFT_STEP, Shape, largest_cache
from llmc.units import MIB, format_size

# Verification and vendor compilers load one chunk at a time, so `auto` keeps a chunk near one large layer's size.
_AUTO_CHUNK_BYTES = 128 * MIB
# An engine keeps several copies of a head's logits. Above this many tokens, they take more memory than its weights.
_WIDEST_HEAD = 64


@dataclass(frozen=True)
class Chunk(Pass):
    """Cuts the model into the embedding, `count` chunks of layers, and the head. The last chunk has the final norm."""

    count: int | Literal["auto"] = "auto"
    auto_layers: int | None = None  # the most layers in an `auto` chunk, for a compiler that slows with depth

    def run(self, program: Program, context: Context) -> Program:
        sections = split_sections(program.graph)
        layers, limit = len(sections.layers), context.capabilities.max_file_bytes or math.inf
        if self.count != "auto" and self.count > layers:
            raise InputError(f"The model has {layers} layers to cut, too few for {self.count} chunks. Ask for fewer.")

        def fewest_within(size: float) -> int | None:
            return next((parts for parts in range(1, layers + 1) if _largest(sections, parts) <= size), None)

        parts = (fewest_within(min(limit, _AUTO_CHUNK_BYTES)) or layers) if self.count == "auto" else self.count
        if self.count == "auto" and self.auto_layers:
            parts = max(parts, math.ceil(layers / self.auto_layers))
        if _largest(sections, parts) > limit:
            enough = fewest_within(limit)
            raise InputError(
                f"With {parts} chunk(s) the largest holds {format_size(_largest(sections, parts))} of weights, and a "
                f"chosen target takes at most {format_size(limit)} a file. "
                + (f"Use --chunks {enough} or auto." if enough else "One layer is too large: use fewer bits.")
            )
        chunks = [Stage(f"chunk{n}", "chunk", chain(graphs)) for n, graphs in enumerate(_runs(sections, parts))]
        embedding, head = Stage("embedding", "embedding", sections.embedding), Stage("head", "head", sections.head)
        return Program((embedding, *chunks, head))


def _runs(sections: Sections, parts: int) -> list[list[Graph]]:
    runs = [list(sections.layers[start:stop]) for start, stop in even_ranges(len(sections.layers), parts)]
    runs[-1].append(sections.final)
    return runs


def _largest(sections: Sections, parts: int) -> int:
    runs = ({weight for graph in run for weight in graph.weights} for run in _runs(sections, parts))
    return max(sum(weight.nbytes for weight in weights) for weights in runs)


@dataclass(frozen=True)
class SplitHead(Pass):
    """Splits the head into slices of the vocabulary, because NPU compilers hang on one huge matrix."""

    def run(self, program: Program, context: Context) -> Program:
        *body, head = program.stages
        limits = context.capabilities
        matrix = head.graph.find("linear")[0].weight
        parts = max(matrix.size / limits.head_slice_elements, matrix.nbytes / (limits.max_file_bytes or math.inf))
        ranges = even_ranges(matrix.rows, math.ceil(parts), multiple=min(64, max(1, matrix.rows // math.ceil(parts))))
        slices = [Stage(f"head{n}", "head", slice_head(head.graph, *rows)) for n, rows in enumerate(ranges)]
        return Program((*body, *slices))


@dataclass(frozen=True)
class AssignCache(Pass):
    """Assigns each stateful node a slot, the index that names its KV cache or other state in the graph's ports.

    With `shared`, layers that keep the same keys and values get the same slot.
    """

    shared: bool = False

    def run(self, program: Program, context: Context) -> Program:
        identities = state_identities(stage.graph for stage in program.stages) if self.shared else {}
        slots: dict[Hashable, int] = {}

        def with_slot(original: Node, node: Node) -> Node | None:
            if not node.states:
                return None
            return node.with_attrs(slot=slots.setdefault(identities.get(original, original), len(slots)))

        return program.map_graphs(lambda graph: graph.rebuild(with_slot))


@dataclass(frozen=True)
class Specialize(Pass):
    """Sets each stage's static shapes, and crops the position tables to the largest KV cache.

    The head gets a one-token graph, which is all that plain generation needs. `wide_head` adds a many-token graph for
    scoring text, and one for each step size that is small enough to verify speculative drafts.
    """

    shapes: tuple[Shape, ...]
    wide_head: bool = True

    def run(self, program: Program, context: Context) -> Program:
        steps = sorted({shape.tokens for shape in self.shapes}, reverse=True)
        wide = [min(steps[0], _WIDEST_HEAD), *(tokens for tokens in steps if tokens <= MAX_DRAFT_STEP)]
        by_role = {
            "embedding": [Shape(tokens, 0) for tokens in steps],
            "chunk": self.shapes,
            "head": [Shape(tokens, 0) for tokens in dict.fromkeys([*(wide if self.wide_head else []), 1])],
        }

        def with_shapes(stage: Stage) -> dict[str, Any]:
            return {"shapes": tuple(by_role[stage.role])}

        return program.rewrite(crop_positions(largest_cache(self.shapes))).map_stages(with_shapes)
