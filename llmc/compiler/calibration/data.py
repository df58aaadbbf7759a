"""The calibration set, and the methods with which a pass observes the activations that it produces."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from llmc.compiler.calibration.stream import BatchObserver, Stream, linear_groups
from llmc.compiler.code_identity import code_identity
from llmc.compiler.heap import release_memory
from llmc.compiler.interpreter import Batch, evaluate
from llmc.compiler.ir import Graph, Node, nodes_needed
from llmc.compiler.progress import Progress
from llmc.compiler.structure import head_of, slice_head
from llmc.compiler.weights import Weight
from llmc.compiler.work_cache import WorkCache, digest
from llmc.errors import InputError

BATCH_TOKENS = 1024
HEAD_TILE_ROWS = 4096


@dataclass(frozen=True)
class ChannelStatistics:
    """Per-channel statistics over all calibration tokens. Each tensor has the node's per-token shape."""

    minimum: Tensor
    maximum: Tensor
    mean: Tensor
    mean_square: Tensor


@dataclass(frozen=True)
class Calibration:
    sequences: Sequence[Sequence[int]]
    cache: WorkCache
    progress: Progress
    device: str = "cpu"
    spill: bool = True  # keep activations on disk. It changes no result.
    # For each further input of a graph, by name: its values [tokens, *shape] for one sequence of ids.
    inputs: Mapping[str, Callable[[Sequence[int]], Tensor]] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    @property
    def window(self) -> int:
        return max(map(len, self.sequences))

    @cached_property
    def key(self) -> str:
        sequences = [list(sequence) for sequence in self.sequences]
        return digest(sequences, torch.device(self.device).type, code_identity(self.inputs))

    @cached_property
    def batches(self) -> list[list[Sequence[int]]]:
        batches: list[list[Sequence[int]]] = []
        for sequence in self.sequences:
            if not batches or sum(map(len, batches[-1])) + len(sequence) > BATCH_TOKENS:
                batches.append([])
            batches[-1].append(sequence)
        return batches

    def limited(self, tokens: int) -> Calibration:
        """Returns a subset of about `tokens` tokens, in whole sequences taken evenly from the set."""
        count = len(self.sequences)
        kept = max(1, min(count, round(count * tokens / self.tokens)))
        return replace(self, sequences=[self.sequences[index * count // kept] for index in range(kept)])

    @contextmanager
    def stream(self, graph: Graph, substitutes: Mapping[Weight, Weight] | None = None) -> Iterator[Stream]:
        """Yields a `Stream` of the calibration set, positioned at the input of a whole model's graph."""
        with self.cache.scratch() as folder:
            lengths = [[len(sequence) for sequence in batch] for batch in self.batches]
            stream = Stream(graph, lengths, self.device, folder if self.spill else None, substitutes, folder)
            ids = (torch.tensor([token for sequence in batch for token in sequence]) for batch in self.batches)
            for name, node in graph.further_inputs.items():
                if name not in self.inputs:
                    raise InputError(
                        f"Calibration has no values for the input {name}. Add them to `Calibration.inputs`."
                    )
                stream.feed(node, (torch.cat([self.inputs[name](item) for item in batch]) for batch in self.batches))
            stream.start_at(graph.input, ids)
            try:
                yield stream
            finally:
                stream.values.clear()
                release_memory()

    def observe(
        self, graph: Graph, observer: BatchObserver, title: str, head: bool = True, positions: Tensor | None = None
    ) -> None:
        """Calls `observer(node, value, batch)` on every result. What it returns, if anything, replaces the value.

        The head's nodes come in slices of the vocabulary, because a batch's logits can take gigabytes. `positions`
        has one for each token of the set; by default every sequence counts up from 0.
        """
        last = head_of(graph)
        inputs = [group[0].inputs[0] for group in linear_groups(graph)]
        with self.stream(graph) as stream, self.progress.task(title, len(inputs) + head) as advance:
            if positions is not None:
                stream.positions = positions.split([sum(lengths) for lengths in stream.lengths])
            for node in graph.further_inputs.values():
                stream.replay(node, observer)
            for node in inputs:
                stream.advance(node, observe=observer)
                advance(1)
            stream.advance(*filter(stream.is_ahead, graph.further_outputs.values()), observe=observer)
            if head:
                _observe_head(stream, last, observer)
                advance(1)

    def statistics(self, graph: Graph, nodes: Sequence[Node]) -> dict[Node, ChannelStatistics]:
        """Returns the per-channel statistics of these nodes, which must come before the head."""
        parts: dict[Node, Tensor | None] = dict.fromkeys(nodes)

        def gather(node: Node, value: Tensor, _batch: Batch) -> None:
            if node in parts:
                new = torch.stack([value.amin(0), value.amax(0), value.sum(0), value.square().sum(0)]).cpu().double()
                if (old := parts[node]) is not None:
                    new = torch.stack([old[0].minimum(new[0]), old[1].maximum(new[1]), *(old[2:] + new[2:])])
                parts[node] = new

        self.observe(graph, gather, "Measuring activations", head=False)
        statistics = {}
        for node, part in parts.items():
            if part is None:
                raise ValueError(f"{node} has no statistics: it is not in the graph, or not before the head")
            statistics[node] = ChannelStatistics(*part[:2].float(), *(part[2:] / self.tokens).float())
        return statistics


@torch.no_grad()
def _observe_head(stream: Stream, last: Node, observer: BatchObserver) -> None:
    source, output = last.inputs[0], stream.graph.output
    head = stream.graph.between(source, output)
    for rows in last.weight.tiles(max(HEAD_TILE_ROWS, last.weight.tile_rows)):
        part = slice_head(head, *rows)
        originals = dict(zip(nodes_needed([part.output], [part.input]), nodes_needed([output], [source]), strict=True))
        held = {weight: weight.read().to(stream.device) for weight in part.weights}
        for lengths, x in zip(stream.lengths, stream.read(source), strict=True):
            batch = Batch(lengths, held, stream.device)
            evaluate([part.output], {part.input: x}, batch, partial(_relay, observer, originals, batch))


def _relay(
    observer: BatchObserver, originals: Mapping[Node, Node], batch: Batch, node: Node, value: Tensor
) -> Tensor | None:
    return observer(originals[node], value, batch)
