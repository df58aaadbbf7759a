"""Runs GPTQ layer by layer. Finished layers and the latest activations go in the work cache, so a run can resume."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from llmc.compiler.calibration import Calibration, Stream, linear_groups
from llmc.compiler.heap import release_memory
from llmc.compiler.ir import Graph, Node, nodes_needed
from llmc.compiler.linalg import rough_dtype
from llmc.compiler.structure import crop_positions, head_of, section_ends
from llmc.compiler.weights import Grid, Weight
from llmc.compiler.weights.saved import SavedQuantized
from llmc.compiler.weights.signs import is_sign_matrix
from llmc.compiler.work_cache import digest
from llmc.passes.quantize.formats import Format, matrix_users
from llmc.passes.quantize.gptq.experts import fit_experts
from llmc.passes.quantize.gptq.fitting import fit_group
from llmc.passes.quantize.gptq.row_feedback import output_covariances
from llmc.passes.quantize.rounding import rounded, with_matrices

_LAYERS, _ACTIVATIONS = "calibrated-layer", "activations"
_ERRORS = "error.json"


@dataclass(frozen=True)
class Block:
    """A layer, or what follows the last one."""

    name: str
    key: str  # the work cache key, which covers this block and all before it
    end: Node
    grids: dict[Node, Grid]  # the linears to calibrate

    @property
    def work(self) -> int:
        return sum(node.weight.size for node in self.grids)

    def files(self, folder: Path) -> dict[Node, Path]:
        return {node: folder / f"{number}.bin" for number, node in enumerate(self.grids)}

    def weights(self, folder: Path) -> dict[Weight, Weight]:
        return {
            node.weight: SavedQuantized(path, node.weight.shape, self.grids[node], node.weight.name, self.key)
            for node, path in self.files(folder).items()
        }


def calibrated_nodes(graph: Graph, formats: Mapping[Weight, Format]) -> dict[Node, Grid]:
    """Returns the linears to quantize with GPTQ, and their grids.

    It skips a shared matrix, which has no single input to fit, and an 8-bit head, which gains too little for its size.
    """
    head, grids = head_of(graph), {}
    for weight, (node, *others) in matrix_users(graph).items():
        grid = formats.get(weight)
        fitted = (node.op == "linear" and not is_sign_matrix(weight)) or node.traits.routed
        if isinstance(grid, Grid) and fitted and not others and (node is not head or grid.bits == 4):
            grids[node] = grid
    return grids


def _blocks(graph: Graph, formats: Mapping[Weight, Format], calibration: Calibration, refine: bool) -> list[Block]:
    grids = calibrated_nodes(graph, formats)
    stored, crop = rounded(formats), crop_positions(calibration.window)
    key = digest(
        calibration.key,
        str(rough_dtype(calibration.device)),
        torch.__version__,
        refine and graph.rewrite(crop).key,  # gradients depend on later layers too
    )
    head = head_of(graph)
    start, blocks = graph.input, []
    for end in [*section_ends(graph)[1:-1], head if head in grids else head.inputs[0]]:
        key = digest(key, with_matrices(graph.between(start, end), stored).rewrite(crop).key)
        inside = {node: grids[node] for node in nodes_needed([end], [start]) if node in grids}
        blocks.append(Block("the head" if end.layer is None else f"layer {end.layer}", key, end, inside))
        start = end
    return [block for block in blocks if block.grids]


def calibrate(
    graph: Graph, formats: Mapping[Weight, Format], calibration: Calibration, refine: bool = False
) -> tuple[dict[Weight, Weight], dict[int, float]]:
    """Returns each matrix's quantized replacement, and the relative error of the hidden state after each layer."""
    blocks, cache = _blocks(graph, formats, calibration, refine), calibration.cache
    weights = rounded(formats)
    missing = []
    for block in blocks:
        if folder := cache.get(_LAYERS, block.key):
            weights |= block.weights(folder)
        else:
            missing.append(block)
    if missing:
        nodes = [node for block in blocks for node, grid in block.grids.items() if refine and grid.bits == 4]
        covariances = output_covariances(graph, nodes, calibration)
        with calibration.stream(graph) as exact, calibration.stream(graph, weights) as quantized:
            exact.rough = quantized.rough = True
            _Walk(calibration, weights, exact, quantized, covariances).run(blocks, missing)
    layers = (block for block in blocks if block.end.layer is not None)
    return weights, {
        block.end.layer or 0: json.loads((cache.path(_LAYERS, block.key) / _ERRORS).read_text()) for block in layers
    }


@dataclass(frozen=True)
class _Walk:
    calibration: Calibration
    weights: dict[Weight, Weight]  # what the quantized stream reads
    exact: Stream
    quantized: Stream
    covariances: Mapping[Node, Path]

    def run(self, blocks: Sequence[Block], missing: Sequence[Block]) -> None:
        cache = self.calibration.cache
        first, last = blocks.index(missing[0]), blocks.index(missing[-1])
        start = next((index for index in range(first, 0, -1) if self._restore(blocks[index - 1])), 0)
        todo = blocks[start : last + 1]
        title = "Calibrating" if not first else f"Calibrating from {missing[0].name}"
        with self.calibration.progress.task(title, sum(block.work for block in todo)) as advance:
            for index, block in enumerate(todo, start):
                if block in missing:
                    with cache.put(_LAYERS, block.key, block.name) as folder:
                        self._cross(block, folder)
                    self.weights.update(block.weights(cache.path(_LAYERS, block.key)))
                else:
                    self._cross(block, None)
                if index < last:
                    self._save(block)
                if index:
                    cache.discard(_ACTIVATIONS, blocks[index - 1].key)
                advance(block.work)

    def _cross(self, block: Block, folder: Path | None) -> None:
        """Advances both streams through the block. Given a `folder`, it also quantizes the block and saves it there."""
        ahead = set(nodes_needed([block.end], self.exact.values))
        for group in linear_groups(self.exact.graph):
            if not ahead.isdisjoint(group):
                self._advance_to(group[0])
            if folder and (nodes := [node for node in group if node in block.grids]):
                files = block.files(folder)
                if group[0].traits.routed:
                    fit_experts(group[0], block.grids[group[0]], files[group[0]], self.exact, self.quantized)
                else:
                    fit_group(nodes, block.grids, files, self.exact, self.quantized, self.covariances)
                saved = block.weights(folder)
                self.weights.update({node.weight: saved[node.weight] for node in nodes})
                release_memory()
        if block.end.layer is not None:
            self._advance(block.end)
            if folder:
                (folder / _ERRORS).write_text(json.dumps(self._relative_error(block.end)))

    def _advance_to(self, node: Node) -> None:
        """Computes the node's inputs. Both streams take the float one's experts, so that their rows pair up."""
        if node.traits.routed and self.exact.is_ahead(chosen := node.inputs[1]):
            self._advance(chosen)
            self.quantized.values[chosen] = self.exact.values[chosen]
        self._advance(*node.inputs)

    def _advance(self, *nodes: Node) -> None:
        self.exact.advance(*nodes)
        self.quantized.advance(*nodes)

    def _relative_error(self, node: Node) -> float:
        pairs = zip(self.exact.read(node), self.quantized.read(node), strict=True)
        ratios = [(a - b).square().sum(1) / a.square().sum(1).clamp(min=1e-20) for a, b in pairs]
        return float(torch.cat(ratios).mean().sqrt())

    def _save(self, block: Block) -> None:
        with self.calibration.cache.put(_ACTIVATIONS, block.key, f"after {block.name}") as folder:
            for name, stream in (("exact", self.exact), ("quantized", self.quantized)):
                with (folder / name).open("wb") as file:
                    for value in stream.values[block.end]:
                        file.write(value.numpy().data)

    def _restore(self, block: Block) -> bool:
        folder = self.calibration.cache.get(_ACTIVATIONS, block.key)
        if folder is None:
            return False
        for name, stream in (("exact", self.exact), ("quantized", self.quantized)):
            with (folder / name).open("rb") as file:
                arrays = (np.fromfile(file, np.float32, sum(lengths) * block.end.size) for lengths in stream.lengths)
                stream.start_at(block.end, (torch.tensor(array).reshape(-1, block.end.size) for array in arrays))
        return True
