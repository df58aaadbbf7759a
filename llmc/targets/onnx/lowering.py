"""Lowers the IR to ONNX Runtime's ops. A value of per-token shape S becomes a tensor [batch, tokens, *S]."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import per_token_nodes
from llmc.compiler.weights import Weight
from llmc.targets.on_demand import OnDemandLowering
from llmc.targets.onnx import attention, matrices
from llmc.targets.onnx.builder import MICROSOFT, OnnxBuilder
from llmc.targets.weight_files import WeightFiles


@dataclass
class Lowering(OnDemandLowering[str]):
    """One ONNX graph in the making. The callables supply what depends on the graph's interface, when first needed."""

    builder: OnnxBuilder
    files: WeightFiles
    int8_activations: bool
    positions: Callable[[], str]  # integers [batch, tokens]
    lengths: Callable[[], tuple[str, str]]  # int32 [batch], the last position; int32 [], one more than that
    cache: Callable[[int, str, int, int], tuple[str, str]]  # (slot, "key" or "value", heads, size) -> past, present
    _per_token: set[Node] = field(init=False)

    def run(self, graph: Graph, x: str, kept_rows: Callable[[str, int], str] | None = None) -> str:
        self._per_token = per_token_nodes(graph)
        return super().run(graph, x, kept_rows)

    def _apply_rule(self, node: Node) -> str:
        return RULES[node.op](self, node)

    def add(self, node: Node) -> str:
        """One kernel adds to the residual stream and takes its RMS norm."""
        inputs = [self.value(item) for item in node.inputs]
        norms = [user for user in self.graph.users[node] if user.op == "rms_norm" and set(user.weights) == {"weight"}]
        vectors = all(item in self._per_token and item.shape == (node.size,) for item in node.inputs)
        if not (norms and vectors):
            return self.builder.op("Add", *inputs)
        norm, total = norms[0], self.builder.fresh_name()
        self._values[norm] = self.builder.fresh_name()
        self.builder.node(
            "SkipSimplifiedLayerNormalization",
            [*inputs, self.floats(norm.weight)],
            [self._values[norm], "", "", total],
            MICROSOFT,
            epsilon=norm.attrs["eps"],
        )
        return total

    def flat(self, node: Node) -> str:
        """The node as [batch, tokens, size]."""
        if len(node.shape) == 1:
            return self.value(node)
        return self.flat(node.inputs[0]) if node.op == "reshape" else self.shaped(self.value(node), (node.size,))

    def shaped(self, x: str, shape: tuple[int, ...]) -> str:
        return self.builder.reshape(x, 0, 0, *shape)

    def floats(self, weight: Weight) -> str:
        stored = self.builder.stored(self.files.regions(weight)[0])
        return self.builder.cast(stored, np.float32) if weight.bits == 16 else stored


def _direct(op: str, **attrs: Any) -> Callable[[Lowering, Node], str]:
    return lambda lowering, node: lowering.builder.op(op, *map(lowering.value, node.inputs), **attrs)


def _norm(op: str, lowering: Lowering, node: Node) -> str:
    builder = lowering.builder
    scale = lowering.floats(node.weight) if "weight" in node.weights else _ones(builder, node.shape[-1])
    bias = [lowering.floats(node.weights["bias"])] if "bias" in node.weights else []
    return builder.op(op, lowering.value(node.inputs[0]), scale, *bias, axis=-1, epsilon=node.attrs["eps"])


def _ones(builder: OnnxBuilder, size: int) -> str:
    return builder.op("Expand", builder.constant([1], np.float32), builder.constant([size]))


def _reshape(lowering: Lowering, node: Node) -> str:
    source = node.inputs[0]
    if len(node.shape) == 1 and source.op == "attention":
        return attention.flat_attention(lowering, source)
    return lowering.flat(source) if len(node.shape) == 1 else lowering.shaped(lowering.value(source), node.shape)


def _slice(lowering: Lowering, node: Node) -> str:
    axis, start, stop = (node.attrs[name] for name in ("axis", "start", "stop"))
    return lowering.builder.slice(lowering.value(node.inputs[0]), axis + 2, start, stop)


def _mean(lowering: Lowering, node: Node) -> str:
    axes = lowering.builder.constant([node.attrs["axis"] + 2])
    return lowering.builder.op("ReduceMean", lowering.value(node.inputs[0]), axes)


def _transpose(lowering: Lowering, node: Node) -> str:
    return _direct("Transpose", perm=[0, 1, *(axis + 2 for axis in node.attrs["order"])])(lowering, node)


_SAME_OP = "Sub Mul Div Pow Neg Abs Exp Log Sqrt Erf Tanh Sigmoid Softplus Relu Gelu"

RULES: dict[str, Callable[[Lowering, Node], str]] = {
    **{op.lower(): _direct(op) for op in _SAME_OP.split()},
    "add": Lowering.add,
    "maximum": _direct("Max"),
    "minimum": _direct("Min"),
    "gelu_tanh": _direct("Gelu", approximate="tanh"),
    "silu": _direct("QuickGelu", domain=MICROSOFT, alpha=1.0),
    "rsqrt": lambda lowering, node: lowering.builder.op("Reciprocal", _direct("Sqrt")(lowering, node)),
    "constant": lambda lowering, node: lowering.floats(node.weight),
    "position": lambda lowering, node: lowering.builder.op(
        "Gather", lowering.floats(node.weight), lowering.positions()
    ),
    "embedding": matrices.embedding,
    "linear": matrices.linear,
    "rms_norm": partial(_norm, "SimplifiedLayerNormalization"),
    "layer_norm": partial(_norm, "LayerNormalization"),
    "rope": attention.rope,
    "attention": lambda lowering, node: lowering.shaped(attention.flat_attention(lowering, node), node.shape),
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "concat": lambda lowering, node: _direct("Concat", axis=node.attrs["axis"] + 2)(lowering, node),
    "mean": _mean,
}
