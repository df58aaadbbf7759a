"""The pass that replaces `quantize` under `--method nncf`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from llmc.compiler.calibration import Calibration, Stream
from llmc.compiler.calibration.costs import body_groups, observation_bytes
from llmc.compiler.heap import release_memory
from llmc.compiler.ir import Graph, Node, Program, nodes_needed
from llmc.compiler.pipeline import Context
from llmc.compiler.structure import crop_positions, section_ends
from llmc.compiler.weights import ArrayWeight, Grid
from llmc.compiler.weights.saved import SavedQuantized
from llmc.compiler.work_cache import digest
from llmc.errors import InputError, UnsupportedError
from llmc.passes.quantize import Quantize, with_matrices
from llmc.passes.quantize.gptq import calibrated_nodes
from llmc.passes.quantize.rounding import rounded
from llmc.targets.openvino.compression.fragments import Fragment, fragments
from llmc.targets.openvino.compression.library import compress
from llmc.units import MIB

_KIND = "nncf-layer"
_LIBRARY_BYTES = 260 * MIB
_COPIES_OF_A_MATRIX = 16


def nncf_bytes(graph: Graph) -> int:
    largest = max(node.weight.size for group in body_groups(graph) for node in group)
    return _LIBRARY_BYTES + max(observation_bytes(graph), 4 * _COPIES_OF_A_MATRIX * largest)


@dataclass(frozen=True)
class NncfQuantize(Quantize):
    """Runs NNCF's AWQ and scale estimation on the layers' 4-bit matrices. The other matrices are rounded to nearest."""

    normal_float: bool = False

    def __post_init__(self) -> None:
        if not find_spec("nncf"):
            raise UnsupportedError(
                'Method nncf needs the package nncf. Run `pip install ".[nncf]"` in llmc\'s source folder.'
            )

    @property
    def name(self) -> str:
        return "quantize"

    def run(self, program: Program, context: Context) -> Program:
        graph = program.graph
        formats = self.formats.assign(graph, context.capabilities)
        grids = {}
        for node, grid in calibrated_nodes(graph, formats).items():
            if grid.bits == 4 and node.layer is not None:
                if node.weight.shape[1] % (grid.group_size or 1):
                    raise UnsupportedError(
                        f"{node.where} is {node.weight.shape[1]} wide, and NNCF needs a group size that divides that. "
                        "Use --group-size channel, an override for the module, or --method gptq."
                    )
                formats[node.weight] = grids[node] = replace(grid, normal_float=self.normal_float)
        if not grids:
            raise InputError("Method nncf compresses 4-bit weights, and this export has none. Use --method rtn.")
        _check_adapters(fragments(graph, graph.nodes, grids) if any(node.updates for node in grids) else [])
        if not context.planning:
            graph = _compress_layers(graph, grids, context.calibration)
        return Program.of(with_matrices(graph, rounded(formats)))


def _check_adapters(parts: Sequence[Fragment]) -> None:
    """AWQ moves scales between a fragment's matrices without saying which, so their adapters could not follow."""
    if adapted := [node for part in parts if len(part.nodes) > 1 for node in part.linears if node.updates]:
        raise UnsupportedError(
            f"Method nncf rescales {adapted[0].where} for AWQ, after which an adapter no longer fits it. "
            "Use --method gptq, or --merge-adapter."
        )


def _compress_layers(graph: Graph, grids: Mapping[Node, Grid], calibration: Calibration) -> Graph:
    """NNCF's statistics come from the float model, so each layer's result is independent of the others'."""
    cache, ends, crop = calibration.cache, section_ends(graph), crop_positions(calibration.window)
    history = digest(calibration.key, version("nncf"))
    results: dict[Node, tuple[Path, str]] = {}
    with calibration.stream(graph) as stream, calibration.progress.task("Compressing", len(ends) - 1) as advance:
        behind: list[Node] = []
        for start, end in pairwise([graph.input, *ends[:-1]]):
            history = digest(history, graph.between(start, end).rewrite(crop).key)
            nodes = nodes_needed([end], [start])
            names = {node: str(number) for number, node in enumerate(nodes) if node in grids}
            key = digest(history, [(name, astuple(grids[node])) for node, name in names.items()])
            if names and cache.get(_KIND, key) is None:
                while behind:
                    stream.advance(behind.pop(0))
                with cache.put(_KIND, key, f"layer {end.layer}") as folder:
                    _compress_layer(fragments(graph, nodes, grids), stream, folder, names)
            behind.append(end)
            results |= {node: (cache.path(_KIND, key) / name, key) for node, name in names.items()}
            advance(1)

    def compressed(original: Node, node: Node) -> Node | None:
        if original not in results:
            return None
        path, key = results[original]
        if path.with_suffix(".npy").exists():
            x, factors = node.inputs[0], torch.from_numpy(np.load(path.with_suffix(".npy")))
            scale = node.beside(
                "constant", weights={"weight": ArrayWeight(factors.reshape(*[1] * len(x.shape[1:]), -1))}
            )
            node = node.replace(inputs=(node.beside("mul", x, scale),))
        return node.with_weights(weight=SavedQuantized(path, node.weight.shape, grids[original], node.weight.name, key))

    return graph.rebuild(compressed)


def _compress_layer(parts: Sequence[Fragment], stream: Stream, folder: Path, names: Mapping[Node, str]) -> None:
    stream.advance(*(node for part in parts for node in part.inputs))
    for part in parts:
        samples = _Samples(stream, part.inputs)
        for node, result in compress(part, samples, len(samples)).items():
            SavedQuantized.write(folder / names[node], part.grid, [result.tile])
            if result.input_scale is not None:
                np.save(folder / f"{names[node]}.npy", result.input_scale.numpy())
        release_memory()


@dataclass(frozen=True)
class _Samples:
    """Returns one sample for each calibration sequence."""

    stream: Stream
    nodes: Sequence[Node]

    def __len__(self) -> int:
        return sum(map(len, self.stream.lengths))

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        for index, lengths in enumerate(self.stream.lengths):
            batches = [self.stream.values[node][index].split(list(lengths)) for node in self.nodes]
            for values in zip(*batches, strict=True):
                yield [value.reshape(1, -1, value.shape[-1]).numpy() for value in values]
