"""The method of one chunk in one shape, with the inputs and outputs that MediaTek's runner gives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from llmc.bundle.ports import Interface
from llmc.compiler.ir import Graph, Node, Stage
from llmc.compiler.weights import Weight
from llmc.shapes import Shape
from llmc.targets.executorch.constants import Constants
from llmc.targets.executorch.form import Form
from llmc.targets.executorch.lowering import Lowering
from llmc.targets.executorch.method import lower_nodes
from llmc.targets.executorch.values import Method, Value, binary, concat, constant, matmul, narrow, unary, view


@dataclass(frozen=True)
class ChunkFile:
    """What one `.pte` file holds."""

    name: str
    stage: Stage
    interface: Interface  # the stage's ports in the `executorch` target, which are computed from the runner's
    window: int  # the model's sliding window. With one, the runner gives every chunk a second mask
    heads: Sequence[Stage] = ()  # of the last chunk


@dataclass(eq=False)
class _MaskLowering(Lowering):
    """Reads position tables by the mask. The runner passes no positions, and its RoPE values ignore any scaling."""

    def at_positions(self, table: Weight) -> Value:
        rows = self.once(_last_position_first, table, self.shape.cache)
        found = matmul(self.once(_one_hot_positions, self.inputs["mask"]), rows)
        return view(found, self.shape.tokens, *table.shape[1:])


def lower(chunk: ChunkFile, shape: Shape, form: Form, constants: Constants) -> Method:
    graph, interface, (tokens, cache) = chunk.stage.graph, chunk.interface, (shape.tokens, shape.cache)
    lowering = _MaskLowering(shape, interface, form, constants)
    layers = graph.find("attention")
    hidden = _input(1, tokens, graph.input.size)
    mask_names = ["mask", f"mask_{chunk.window}"] if chunk.window else ["mask"]
    masks = {name: _input(1, 1, tokens, cache + tokens) for name in mask_names}
    rotary = _input(1, 2, tokens, layers[0].inputs[1].shape[1])
    # All the keys and then all the values, as MediaTek's exporter orders them.
    kept = [
        (interface.states_in(node.attrs["slot"])[side], node.states[side].source) for side in (0, 1) for node in layers
    ]
    caches = [_input(*state.tensor_shape(cache)) for state, _ in kept]

    lowering.inputs[interface.main_input] = view(hidden, tokens, -1)
    for name, mask in masks.items():  # from 0 and -100 to 1 and 0, exactly in float16 too
        lowering.inputs[name] = view(unary("relu", binary("add", mask, 1.0)), tokens, -1)
    for name in interface.find("distances"):
        distances = torch.arange(cache, cache + tokens)[:, None] - torch.arange(cache + tokens)
        lowering.inputs[name] = constant(distances.clamp(min=0).float())
    for (state, source), past in zip(kept, caches, strict=True):
        lowering.inputs[interface.name("state_in", state)] = lowering.rounded_as(source, past)

    result = lower_nodes(lowering, graph)[graph.output]
    if chunk.heads:
        result = _logits(lowering, [head.graph for head in chunk.heads], result)
    # The runner gives a cache's input and output the same memory, so these come after everything that reads it.
    shifted = []
    for state, source in kept:
        past, new = (
            lowering.inputs[interface.name("state_in", state)],
            lowering.outputs[interface.name("state_out", state)],
        )
        shifted.append(_shifted(lowering, source, past, new))
    return Method([hidden, *masks.values(), rotary, *caches], [view(result, 1, tokens, -1), *shifted])


def _input(*shape: int) -> Value:
    return Value("input", shape)


def _logits(lowering: Lowering, heads: Sequence[Graph], final: Value) -> Value:
    lowering.inputs[lowering.interface.main_input] = final
    slices = [lower_nodes(lowering, head)[head.output] for head in heads]
    return slices[0] if len(slices) == 1 else lowering.rounded_as(heads[0].output, concat(slices, 1))


def _shifted(lowering: Lowering, source: Node, past: Value, new: Value) -> Value:
    """Returns the cache without its oldest slots, and with the step's tokens at its end."""
    tokens, cache = new.shape[2], past.shape[2]
    parts = [narrow(past, 2, tokens, cache), new] if tokens < cache else [new]
    return lowering.rounded_as(source, concat(parts, 2))


def _one_hot_positions(visible: Value) -> Value:
    """Returns [tokens, cache] with a 1 in column `cache - 1 - position` of each row, and none in a row of padding.

    A token sees an unbroken run of columns that ends at its own, so the run's start gives its position. Everything
    here is 0 or 1, which float16 holds exactly, whereas a count of the columns would be rounded past 2,048.
    """
    tokens, span = visible.shape
    cache = span - tokens
    # Rows that are one longer move row i left by i, which puts every token's own column at `cache`.
    aligned = view(concat([view(visible, span, tokens), constant(torch.zeros(1, tokens))], 0), tokens, span + 1)
    return binary("sub", narrow(aligned, 1, 1, cache + 1), narrow(aligned, 1, 0, cache))


def _last_position_first(table: Weight, cache: int) -> Value:
    return constant(table.read_rows(0, cache).reshape(cache, -1).flip(0))
