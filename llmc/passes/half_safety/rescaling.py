"""Rebuilds a graph so that each node holds its true value times a power of two."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch

from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import ArrayWeight, ComputedWeight, MappedWeight
from llmc.passes.half_safety import limits
from llmc.passes.half_safety.limits import factor_within, refusal
from llmc.passes.half_safety.meter import NORMS, Figures


class Rescaling:
    """Scales values down just before they would overflow. Later ops carry the factor until a norm cancels it."""

    def __init__(
        self, graph: Graph, figures: Mapping[Node, Figures], peaks: Mapping[Node, float] | None = None
    ) -> None:
        """`peaks` makes room for larger values than were measured."""
        self.factors: dict[Node, float] = {}
        self.scaled_norms = self.self_scaling_norms = 0
        self._figures, self._peaks = figures, peaks or {}
        self._versions: dict[tuple[Node, float], Node] = {}
        for node in graph:
            built, factor = self._rebuild(node)
            self._versions[node, factor], self.factors[node] = built, factor
            self._check_precision(node, factor, node)
        self.result = graph.with_outputs(lambda node: self._unscaled(node, node))

    def _rebuild(self, node: Node) -> tuple[Node, float]:
        room = min(1.0, factor_within(self._peaks.get(node, self._figures[node].peak), limits.LARGEST_VALUE))
        held = [self.factors[item] for item in node.inputs]
        if node.traits.proportional and node.dtype == "float":
            factor = min(room, *held)
            return _with_weights_times(self._reading(node, [factor] * len(held)), factor, "bias"), factor
        if node.op == "mul":
            factor = min(room, math.prod(held))
            louder = max((0, 1), key=lambda side: self._figures[node.inputs[side]].typical * held[side])
            held[louder] *= factor / math.prod(held)
            return self._reading(node, held), factor
        if node.op == "div":
            factor = min(room, held[0])
            divisor = self._unscaled(node.inputs[1], node)
            return node.replace(inputs=(self._at(node.inputs[0], factor, node), divisor)), factor
        if node.op == "attention":
            return self._reading(node, held).with_attrs(scale=node.attrs["scale"] / (held[0] * held[1])), held[2]
        if node.op in NORMS:
            return self._norm(node, room), room
        if node.is_table:
            return _with_weights_times(node, room, "weight"), room
        if node.traits.lookup_tables and not node.inputs[0].shape:  # the lookup stays on the CPU, in float32
            return _times(node, room, node), room
        built = node.replace(inputs=tuple(self._unscaled(item, node) for item in node.inputs))
        if self._figures[node].peak > limits.LARGEST_FIXED_VALUE:
            raise refusal(node, f"its {node.op} gives values of {self._figures[node].peak:.3g}")
        return built, 1.0

    def _norm(self, node: Node, room: float) -> Node:
        """Returns the norm with its input scaled so that the squares neither overflow nor underflow, for any token."""
        (source,), seen, eps = node.inputs, self._figures[node], node.attrs["eps"]
        node = _with_weights_times(node, room, "weight", "bias")
        if factor := norm_factor(seen, self._figures[source].peak, eps):
            self.scaled_norms += factor != 1
            return node.replace(inputs=(self._converted(source, factor, node),)).with_attrs(eps=eps * factor**2)
        self.self_scaling_norms += 1
        factor = self.factors[source]
        return _self_scaling_norm(node, self._versions[source, factor], math.sqrt(eps) * factor)

    def _reading(self, node: Node, factors: list[float]) -> Node:
        inputs = (self._at(item, factor, node) for item, factor in zip(node.inputs, factors, strict=True))
        return node.replace(inputs=tuple(inputs))

    def _unscaled(self, node: Node, reader: Node) -> Node:
        if (peak := self._figures[node].peak) > limits.LARGEST_FIXED_VALUE:
            raise refusal(reader, f"its {reader.op} meets values of {peak:.3g}, and cannot take them scaled down")
        return self._at(node, 1.0, reader)

    def _at(self, node: Node, factor: float, reader: Node) -> Node:
        # In a sum, a term that underflows is negligible beside the far larger one.
        if reader.op not in ("add", "sub"):
            self._check_precision(node, factor, reader)
        return self._converted(node, factor, reader)

    def _converted(self, node: Node, factor: float, reader: Node) -> Node:
        if (node, factor) not in self._versions:
            held = self.factors[node]
            if node.is_table:
                self._versions[node, factor] = _with_weights_times(node, factor, "weight")
            else:
                self._versions[node, factor] = _times(self._versions[node, held], factor / held, reader)
        return self._versions[node, factor]

    def _check_precision(self, node: Node, factor: float, reader: Node) -> None:
        typical = self._figures[node].typical
        if typical * factor < limits.SMALLEST_NORMAL <= typical:
            raise refusal(
                reader,
                f"its largest values need a factor of {factor:.3g}, which erases usual ones of {typical:.3g}",
            )


def norm_factor(seen: Figures, input_peak: float, eps: float) -> float | None:
    """Returns a factor on a norm's input with which no square overflows or vanishes, or None if there is none."""
    most = min(
        factor_within(max(seen.squared_peak, math.sqrt(eps)), limits.LARGEST_NORM_INPUT),
        factor_within(input_peak, limits.LARGEST_VALUE),
    )
    least_square = seen.least_mean_square + eps
    return next(
        (item for item in (min(1.0, most), most) if least_square * item**2 >= limits.SMALLEST_MEAN_SQUARE), None
    )


def _times(x: Node, factor: float, place: Node) -> Node:
    while factor != 1:
        step = min(max(factor, limits.SMALLEST_NORMAL), 1 / limits.SMALLEST_NORMAL)  # the constant is float16 too
        x, factor = place.beside("mul", x, _scalar(step, x, place)), factor / step
    return x


def _scalar(value: float, like: Node, place: Node) -> Node:
    return place.beside("constant", weights={"weight": ArrayWeight(torch.full([1] * len(like.shape), value))})


def _with_weights_times(node: Node, factor: float, *roles: str) -> Node:
    if factor == 1:
        return node
    times = partial(torch.mul, other=factor)
    return node.with_weights(**{role: MappedWeight(times, node.weights[role]) for role in {*roles} & {*node.weights}})


def _self_scaling_norm(norm: Node, x: Node, root_eps: float) -> Node:
    """Returns a norm that first divides each token by its mean magnitude, for when no static factor suits all tokens.

    No value exceeds the width times that mean, so no square can overflow, whatever the text.
    """
    op: Callable[..., Node] = norm.beside
    axis, width = len(x.shape) - 1, x.shape[-1]
    if norm.op == "layer_norm":
        x = op("sub", x, op("mean", x, axis=axis))
    size = op("maximum", op("mean", op("abs", x), axis=axis), _scalar(max(root_eps, limits.SMALLEST_NORMAL), x, norm))
    shrink = min(1.0, factor_within(width, 2 * limits.LARGEST_NORM_INPUT))
    y, floor = (_times(op("div", part, size), shrink, norm) for part in (x, _scalar(root_eps, x, norm)))
    y = op("div", y, op("sqrt", op("add", op("mean", op("mul", y, y), axis=axis), op("mul", floor, floor))))
    for role, kind in (("weight", "mul"), ("bias", "add")):
        if role in norm.weights:
            shaped = ComputedWeight(torch.clone, norm.weights[role], shape=(*[1] * axis, width))
            y = op(kind, y, op("constant", weights={"weight": shaped}))
    return y
