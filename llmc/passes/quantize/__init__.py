"""Decides how each matrix is stored, and rounds it."""

from dataclasses import dataclass

from llmc.compiler.ir import Program
from llmc.compiler.pipeline import Context, Pass
from llmc.passes.quantize.formats import Format, Formats, WeightRule
from llmc.passes.quantize.gptq import calibrate
from llmc.passes.quantize.mixed_precision import spend
from llmc.passes.quantize.rounding import rounded, with_matrices

__all__ = ["Format", "Formats", "Quantize", "WeightRule", "with_matrices"]


@dataclass(frozen=True)
class Quantize(Pass):
    """Quantizes each matrix, by round-to-nearest or, if `calibrated`, with GPTQ.

    linear(x, weight=f32[1536,576])  ->  linear(x, weight=i4g64[1536,576])

    `spare_bytes` is an extra size budget. It goes to smaller groups or more bits for the most sensitive matrices.
    `refine` adds a backward pass, with which the attention's projections also feed errors back across rows.
    """

    formats: Formats
    calibrated: bool = False
    spare_bytes: int = 0
    refine: bool = False

    def run(self, program: Program, context: Context) -> Program:
        graph = program.graph
        formats = self.formats.assign(graph, context.capabilities)
        if self.spare_bytes:
            formats |= spend(graph, formats, self.formats, self.spare_bytes, self.calibrated, context)
        if self.calibrated and not context.planning:
            weights, context.findings["layer_errors"] = calibrate(graph, formats, context.calibration, self.refine)
        else:
            weights = rounded(formats)
        return Program.of(with_matrices(graph, weights))
