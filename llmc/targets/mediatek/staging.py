"""Cuts a model as MediaTek's runner needs it, and refuses what that runner cannot serve."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from llmc.compiler.ir import Graph, Node, Program
from llmc.compiler.pipeline import Context
from llmc.compiler.structure import chain, split_sections
from llmc.errors import InputError, UnsupportedError
from llmc.passes.staging import Chunk
from llmc.shapes import DEFAULT_STEP, Shape, largest_cache


@dataclass(frozen=True)
class EvenChunk(Chunk):
    """Gives each chunk the same number of layers, and leaves only the table look-up in the embedding stage."""

    @property
    def name(self) -> str:
        return Chunk().name

    def run(self, program: Program, context: Context) -> Program:
        layers = len(split_sections(program.graph).layers)
        divisors = [count for count in range(1, layers + 1) if layers % count == 0]
        if self.count != "auto" and self.count not in divisors:
            raise InputError(
                f"MediaTek's runner needs the same number of layers in every chunk, and {layers} layers do not divide "
                f"into {self.count}. Set --chunks to {', '.join(map(str, divisors))} or auto."
            )
        fewest = len(super().run(program, context).with_role("chunk"))
        count = next(count for count in divisors if count >= fewest)
        embedding, first, *later = Chunk(count).run(program, context).stages
        table, *others = embedding.graph.find("embedding")
        if others or table.inputs[0] is not embedding.graph.input or embedding.graph.users[table.inputs[0]] != [table]:
            raise _refusal("one look-up of the token ids, in one table", [table, *others])
        moved = chain([embedding.graph.between(table, embedding.graph.output), first.graph])
        return Program((replace(embedding, graph=Graph(table)), replace(first, graph=moved), *later))


def check_shapes(shapes: Sequence[Shape]) -> None:
    widest, cache = max(shape.tokens for shape in shapes), largest_cache(shapes)
    if set(shapes) != {Shape(widest, cache), Shape(1, cache)}:
        prompt = Shape(widest if widest > 1 else min(DEFAULT_STEP, cache), cache)
        raise InputError(
            "MediaTek's runner takes one shape for the prompt and one of 1 token, with the same cache size, not "
            f"{', '.join(map(str, shapes))}. Use --shapes {prompt},{Shape(1, cache)}."
        )


def check_stages(program: Program) -> None:
    """The runner takes one cache shape, window and chunk length, and passes only the hidden state between chunks."""
    layers = program.find("attention")
    if not layers:
        raise _refusal("attention layers", [])
    _check_alike("one shape for all keys and values", layers, lambda node: tuple(item.shape for item in node.states))
    if layers[0].inputs[1].shape != layers[0].inputs[2].shape:
        raise _refusal("one shape for all keys and values", layers[:1])
    sliding = [node for node in layers if node.attrs["window"]]
    _check_alike("one size for all sliding windows", sliding, lambda node: node.attrs["window"])
    if len({len(stage.graph.find("attention")) for stage in program.with_role("chunk")}) > 1:
        raise UnsupportedError(
            "MediaTek's runner needs the same number of attention layers in every chunk, and this model's differ. "
            "Use --chunks 1, or -t executorch."
        )
    if further := [node for stage in program.stages for node in stage.graph.further_inputs.values()]:
        raise _refusal("chunks that read only the hidden state", further)


def _check_alike(need: str, nodes: Sequence[Node], trait: Callable[[Node], Hashable]) -> None:
    kinds = {trait(node): node for node in nodes}
    if len(kinds) > 1:
        raise _refusal(need, list(kinds.values()))


def _refusal(need: str, nodes: Sequence[Node]) -> UnsupportedError:
    where = f" ({', '.join(dict.fromkeys(node.where for node in nodes))})" if nodes else ""
    return UnsupportedError(f"MediaTek's runner needs {need}, unlike this model{where}. Use -t executorch.")
