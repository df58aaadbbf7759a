"""A weight quantizer that uses calibration statistics, and streams as llmc's own does."""

from dataclasses import dataclass

import torch

import llmc


@dataclass(frozen=True)
class ClipQuantizer(llmc.Pass):
    """Quantizes the layers to 4 bits, clipping each group where that best keeps the products with real activations."""

    ratios: tuple[float, ...] = (1.0, 0.9, 0.8, 0.7, 0.6)
    before = "quantize"  # which leaves these matrices alone, and does the rest

    def run(self, program: llmc.Program, context: llmc.Context) -> llmc.Program:
        graph = program.graph
        linears = {node for node in graph.find("linear") if node.layer is not None}
        statistics = context.calibration.statistics(graph, [node.inputs[0] for node in linears])

        def quantize(original: llmc.Node, node: llmc.Node) -> llmc.Node | None:
            if original not in linears:
                return None
            grid = llmc.choose_format(node, 4, None, context.capabilities)
            energy = statistics[original.inputs[0]].mean_square.reshape(-1, node.weight.shape[1]).mean(0)
            return node.with_weights(weight=ClippedWeight(node.weight, grid, energy, self.ratios))

        return llmc.Program.of(graph.rebuild(quantize))


class ClippedWeight(llmc.QuantizedWeight):
    def __init__(self, source: llmc.Weight, grid: llmc.Grid, energy: torch.Tensor, ratios: tuple[float, ...]) -> None:
        super().__init__(source.shape, grid, source.name)
        self.source, self.energy, self.ratios = source, energy, ratios

    @property
    def tile_rows(self) -> int:
        return self.source.tile_rows

    def read_quantized(self, start: int, stop: int) -> llmc.QuantizedTile:
        grid = self.grid
        groups, energy = grid.grouped(self.source.read_rows(start, stop)), grid.grouped(self.energy[None])

        def error(scales: torch.Tensor) -> torch.Tensor:
            return ((grid.round(groups, scales) * scales[..., None] - groups).square() * energy).sum(-1)

        candidates = torch.stack([grid.storable(ratio * grid.covering_scales(groups)) for ratio in self.ratios])
        best = torch.stack([error(scales) for scales in candidates]).argmin(0, keepdim=True)
        scales = grid.stepped(candidates.gather(0, best)[0])
        return llmc.QuantizedTile(grid.round(groups, scales).to(torch.int8).flatten(1)[:, : self.shape[1]], scales)
