"""Folds orthogonal rotations into the weights. They spread outliers, which quantize badly, over all channels."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from llmc.compiler.ir import Graph, Node, Program
from llmc.compiler.pipeline import Context, Pass
from llmc.compiler.structure import head_of
from llmc.compiler.weights import ComputedWeight, ExpertwiseWeight, MappedWeight, QuantizedWeight, Weight
from llmc.passes.online_rotation import rotate_online, rotated_inputs
from llmc.passes.quantize import Formats

log = logging.getLogger("llmc")

_COLUMNS_AT_ONCE = 256


@dataclass(frozen=True)
class Rotate(Pass):
    """Rotates the residual stream and each value head, wherever the graph's structure makes that exact.

    linear(rms_norm(x, g), W)  ->  linear(rms_norm(x R), W diag(g) R)

    The final norm's weight becomes a separate width-by-width matrix, so that a tied head stays tied.

    Given the `online` formats, matrices with 4 bits and one scale a row have their inputs rotated at run time instead.
    """

    online: Formats | None = None

    def run(self, program: Program, context: Context) -> Program:
        graph, heads = _rotate_value_heads(program.graph)
        if self.online and (readers := rotated_inputs(graph, self.online.assign(graph, context.capabilities))):
            graph = rotate_online(graph, readers)
            if not all(x.traits.elementwise for x in readers):  # else every norm's gain can still be folded
                context.findings["rotation"] = {"residual": False, "value_heads": heads, "online": len(readers)}
                return Program.of(graph)
        stream, obstacle = _residual_stream(graph)
        context.findings["rotation"] = {"residual": obstacle is None, "value_heads": heads}
        if obstacle is None:
            return Program.of(_rotate_residual(graph, stream))
        context.findings["rotation"]["obstacle"] = f"{obstacle.op} at {obstacle.where}"
        if not context.planning:
            log.info("The residual stream is not rotated, because of the %s at %s.", obstacle.op, obstacle.where)
        return Program.of(graph)


@cache
def _signs(width: int) -> Tensor:
    return torch.randint(0, 2, (width,), generator=torch.Generator().manual_seed(width)) * 2.0 - 1


def rotated(x: Tensor) -> Tensor:
    """Returns `x @ R`, where R is random signs followed by the Hartley transform.

    It spreads outliers as a Hadamard transform does, but exists for every width.
    """
    spectrum = torch.fft.fft(x * _signs(x.shape[-1]), norm="ortho")
    return spectrum.real - spectrum.imag


def residual_rotation(width: int) -> Tensor:
    return rotated(torch.eye(width))


def _reading(rows: Tensor, *gain: Tensor, size: int | None = None) -> Tensor:
    """Returns `rows @ diag(gain) @ R`, for a matrix whose input is rotated. R acts on blocks of `size` channels."""
    rows = rows * gain[0] if gain else rows
    return rotated(rows.reshape(len(rows), -1, size or rows.shape[-1]))


def _writing(matrix: Tensor, size: int | None = None) -> Tensor:
    """Returns `Rᵀ @ matrix`, for a matrix or bias whose output is to be rotated. R acts on blocks of `size` rows."""
    matrix = matrix.reshape(len(matrix), -1)
    result = torch.empty_like(matrix)
    for start in range(0, matrix.shape[1], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        result[:, columns] = _reading(matrix[:, columns].T, size=size).flatten(1).T
    return result


def _gain_between_rotations(gain: Tensor) -> Tensor:
    return _writing(rotated(torch.diag(gain)))


def _with_rotated_outputs(node: Node, function: Callable[[Tensor], Tensor]) -> Node:
    kind = partial(ExpertwiseWeight, experts=node.experts) if node.traits.routed else ComputedWeight
    change = partial(kind, function)
    return _with_changed(node, node.traits.rotation.writers, change).with_factors(up=change)


def _with_rotated_inputs(node: Node, change: Callable[[Weight], Weight]) -> Node:
    return _with_changed(node, node.traits.rotation.readers, change).with_factors(down=change)


def _with_changed(node: Node, roles: tuple[str, ...], change: Callable[[Weight], Weight]) -> Node:
    return node.with_weights(**{role: change(weight) for role, weight in node.weights.items() if role in roles})


def _has_float_weights(node: Node) -> bool:
    return not any(isinstance(weight, QuantizedWeight) for weight in node.weights.values())


def _can_read(node: Node, source: Node) -> bool:
    """Returns whether the node's weights can absorb a rotation of `source`."""
    only_first = node.inputs[0] is source and source not in node.inputs[1:]
    return bool(node.traits.rotation.readers) and only_first and _has_float_weights(node)


def _is_float_linear(node: Node) -> bool:
    return node.op == "linear" and _has_float_weights(node)


def _rotate_value_heads(graph: Graph) -> tuple[Graph, int]:
    """Returns the graph with each value head rotated, and the number of attention nodes that this changed.

    Attention only averages values, so a rotation folded into the value projection can be undone in the output one.
    """

    def only_user(node: Node) -> Node | None:
        return graph.users[node][0] if len(graph.users[node]) == 1 and node not in graph.outputs.values() else None

    writers, readers = {}, {}
    for node in graph.find("attention"):
        value, flat = node.inputs[2], only_user(node)
        if value.op != "reshape" or only_user(value) is not node or value in node.inputs[:2]:
            continue
        writer, reader = value.inputs[0], only_user(flat) if flat and flat.shape == (node.size,) else None
        if reader and _is_float_linear(reader) and _is_float_linear(writer) and len(writer.shape) == 1:  # noqa: SIM102
            if only_user(writer) is value:
                writers[writer] = readers[reader] = value.shape[1]

    def rotate(original: Node, node: Node) -> Node:
        if original in writers:
            node = _with_rotated_outputs(node, partial(_writing, size=writers[original]))
        if original in readers:
            node = _with_rotated_inputs(node, partial(MappedWeight, partial(_reading, size=readers[original])))
        return node

    return graph.rebuild(rotate), len(writers)


def _residual_stream(graph: Graph) -> tuple[set[Node], Node | None]:
    """Returns the values that would be rotated, and a node that makes rotating them inexact, if there is one."""
    stream: set[Node] = set()
    pending = graph.find("embedding")[:1]
    while pending:
        node = pending.pop()
        if node in stream:
            continue
        stream.add(node)
        rotation = node.traits.rotation
        if len(node.shape) != 1 or node.size == 1 or node in graph.outputs.values() or not _has_float_weights(node):
            return stream, node
        if rotation.passes:
            pending += node.inputs
        elif (scaled := _scaled_operand(node)) is not None:
            pending.append(scaled)
        elif not (rotation.writers or rotation.tables):
            return stream, node
        for user in graph.users[node]:
            if user.traits.rotation.passes or _scaled_operand(user) is node:
                pending.append(user)
            elif user.op == "rms_norm":
                if obstacle := _obstacle_after_norm(graph, user):
                    return stream, obstacle
            elif not _can_read(user, node):
                return stream, user
    return stream, None


def _scaled_operand(node: Node) -> Node | None:
    """Returns the operand that the node scales by one number a token, such as a shared expert's gate."""
    if node.op in ("mul", "div") and node.inputs[1].size == 1:
        return node.inputs[0]
    if node.op == "mul" and node.inputs[0].size == 1:
        return node.inputs[1]
    return None


def _obstacle_after_norm(graph: Graph, node: Node) -> Node | None:
    """Returns a node that needs the normed value itself, and so cannot absorb the rotation and the norm's gain."""
    if node in graph.outputs.values():
        return node
    for user in graph.users[node]:
        if _scaled_operand(user) is node:
            if obstacle := _obstacle_after_norm(graph, user):
                return obstacle
        elif not _can_read(user, node):
            return user
    return None


def _rotate_residual(graph: Graph, stream: set[Node]) -> Graph:
    head = head_of(graph)
    rotated_table = cache(partial(MappedWeight, _reading))  # one weight for a tied embedding and head
    gains: dict[Node, tuple[Weight, ...]] = dict.fromkeys(stream, ())  # the norm gains that each value's readers absorb

    def rotate(original: Node, node: Node) -> Node:
        source, rotation = _scaled_operand(original) or next(iter(original.inputs), None), original.traits.rotation
        if rotation.readers and source in gains:
            if original is head:
                return _after_gain(_with_rotated_inputs(node, rotated_table), gains[source])
            node = _with_rotated_inputs(node, partial(MappedWeight, _reading, whole=gains[source]))
        elif original.op == "rms_norm" and source in stream:
            gains[original] = tuple(node.weights.values())
            return node.with_weights(weight=None)
        elif source in gains and original not in stream:
            gains[original] = gains[source]
        if original not in stream:
            return node
        return _with_rotated_outputs(_with_changed(node, rotation.tables, rotated_table), _writing)

    return graph.rebuild(rotate)


def _after_gain(head: Node, gain: tuple[Weight, ...]) -> Node:
    x = head.inputs[0]
    if gain:
        matrix = ComputedWeight(_gain_between_rotations, *gain, shape=(x.size, x.size))
        x = Node("linear", (x,), weights={"weight": matrix}, module=f"{x.module}.rotated_gain".lstrip("."))
    return head.replace(inputs=(x,))
