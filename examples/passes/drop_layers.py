"""Makes a model shallower."""

from dataclasses import dataclass

import llmc


@dataclass(frozen=True)
class DropLayers(llmc.Pass):
    """Leaves out whole layers, by their numbers in the source model."""

    layers: tuple[int, ...]
    changes_model = True

    def run(self, program: llmc.Program, context: llmc.Context) -> llmc.Program:
        present, dropped = set(program.graph.layers), set(self.layers)
        if not dropped < present:
            raise llmc.InputError(f"Choose some, but not all, of the layers {sorted(present)}.")
        parts = llmc.split_sections(program.graph)
        kept = [layer for layer in parts.layers if dropped.isdisjoint(layer.layers)]
        return llmc.Program.of(llmc.chain([parts.embedding, *kept, parts.final, parts.head]))
