"""Fuses subgraphs into the ops that engines have kernels for, however the model's code writes them."""

from dataclasses import dataclass

from llmc.compiler.ir import Program
from llmc.compiler.pipeline import Context, Pass
from llmc.passes.fuse.activations import fuse_activations, square_as_product
from llmc.passes.fuse.norms import fuse_norm
from llmc.passes.fuse.rope import fuse_rope


@dataclass(frozen=True)
class Fuse(Pass):
    """Fuses norms, rotary embeddings and activation functions that are written as arithmetic into single ops.

    x * rsqrt(mean(x ** 2) + eps) * w        ->  rms_norm(x, weight=w, eps)
    x * cos + rotate_half(x) * sin           ->  rope(x, cos, sin)
    0.5 * x * (1 + tanh(c * (x + k * x**3))) ->  gelu_tanh(x)
    x ** 2                                   ->  x * x
    """

    def run(self, program: Program, context: Context) -> Program:
        return program.rewrite(fuse_norm).map_graphs(fuse_rope).map_graphs(fuse_activations).rewrite(square_as_product)
