"""The reference interpreter, which defines what a graph computes. It runs in float32, on whole sequences."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llmc.compiler import linalg
from llmc.compiler.ir import MAIN, Graph, Node, Program, nodes_needed
from llmc.compiler.weights import Weight, slice_rows

Observer = Callable[[Node, Tensor], Tensor | None]

_PROJECTED_AT_ONCE = 2**22  # elements of a weight


class Batch:
    """Sequences packed along one token axis. Weights are read in tiles, unless they are preloaded in `held`."""

    def __init__(
        self,
        lengths: Sequence[int],
        held: Mapping[Weight, Tensor] | None = None,
        device: torch.device | str = "cpu",
        start: int = 0,
        substitutes: Mapping[Weight, Weight] | None = None,
        positions: Tensor | None = None,
    ) -> None:
        self.lengths = lengths
        self.held = held or {}
        self.substitutes = substitutes or {}  # tables and stacks of experts to read in place of others
        self.device = device
        if positions is None:
            positions = torch.cat([torch.arange(start, start + length) for length in lengths])
        self.positions = positions  # each token's position in its sequence

    @cached_property
    def sequence_lengths(self) -> Tensor:
        """For each token, the length of its sequence, counting any positions that the batch leaves out."""
        parts = self.positions.split(list(self.lengths))
        return torch.cat([(part.max() + 1).expand(len(part)) for part in parts if len(part)])

    def read(self, weight: Weight) -> Tensor:
        return self.held[weight] if weight in self.held else weight.read().to(self.device)

    def lookup(self, weight: Weight, rows: Tensor) -> Tensor:
        if weight in self.held:
            return self.held[weight][rows.to(self.device)]
        weight, rows = self.substitutes.get(weight, weight), rows.cpu()
        found = torch.empty(len(rows), *weight.shape[1:])
        tile_of = rows // weight.tile_rows
        for tile in tile_of.unique().tolist():
            wanted = tile_of == tile
            first, last = int(rows[wanted].min()), int(rows[wanted].max())
            found[wanted] = weight.read_rows(first, last + 1)[rows[wanted] - first]
        return found.to(self.device)

    def project(self, x: Tensor, weight: Weight) -> Tensor:
        if weight in self.held:
            return linalg.linear(x, self.held[weight])
        tiles = weight.tiles(max(weight.tile_rows, _PROJECTED_AT_ONCE // weight.shape[1]))
        parts = [linalg.linear(x, weight.read_rows(start, stop).to(self.device)) for start, stop in tiles]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def project_rows(self, x: Tensor, weight: Weight, start: int, stop: int) -> Tensor:
        """Multiplies by one expert's rows of a stack, and reads no others."""
        if weight in self.held:
            return linalg.linear(x, self.held[weight][start:stop])
        rows = slice_rows(self.substitutes.get(weight, weight), start, stop)
        # A backward pass reads the expert again, rather than keep every expert until then.
        return checkpoint(self.project, x, rows, use_reentrant=False) if x.requires_grad else self.project(x, rows)


def first_tokens(lengths: Sequence[int]) -> Tensor:
    """Returns where each of a batch's sequences starts."""
    return torch.tensor([0, *lengths[:-1]]).cumsum(0)


def evaluate(
    targets: Sequence[Node], known: Mapping[Node, Tensor], batch: Batch, observe: Observer | None = None
) -> list[Tensor]:
    """Computes `targets` from the `known` values, and no more. `observe` sees each result, and may replace it."""
    needed = nodes_needed(targets, known)
    readers = Counter([*targets, *(item for node in needed for item in node.inputs)])
    values = dict(known)
    for node in needed:
        value = node.traits.evaluate(batch, node, *(values[item] for item in node.inputs))
        replacement = observe(node, value) if observe else None
        values[node] = value if replacement is None else replacement
        for item in node.inputs:
            readers[item] -= 1
            if not readers[item]:
                del values[item]
    return [values[node] for node in targets]


def run_graph(graph: Graph, x: Tensor, batch: Batch | None = None, observe: Observer | None = None) -> Tensor:
    """Returns the graph's output for `x`: ids [tokens] or hidden states [tokens, width]. By default, one sequence."""
    return evaluate([graph.output], {graph.input: x}, batch or Batch([len(x)]), observe)[0]


def run_outputs(
    graph: Graph, inputs: Mapping[str, Tensor], batch: Batch | None = None, observe: Observer | None = None
) -> dict[str, Tensor]:
    """Returns every output of the graph by name, from its inputs by name. Each is [tokens, *shape]."""
    known = {node: inputs[name] for name, node in graph.inputs.items() if name in inputs}
    values = evaluate(list(graph.outputs.values()), known, batch or Batch([len(inputs[MAIN])]), observe)
    return dict(zip(graph.outputs, values, strict=True))


def run_program(program: Program, ids: Sequence[int], inputs: Mapping[str, Tensor] | None = None) -> Tensor:
    """Returns the logits [tokens, vocabulary] of one sequence. `inputs` has the further inputs that no stage gives."""
    values = {**(inputs or {}), MAIN: torch.as_tensor(ids, dtype=torch.int64)}
    for stage in program.stages:
        if stage.role != "head":
            values |= run_outputs(stage.graph, values)
    x, heads = values[MAIN], program.with_role("head")
    return torch.cat([run_graph(stage.graph, x) for stage in heads], -1) if heads else x
