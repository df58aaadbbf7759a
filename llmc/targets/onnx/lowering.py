"""Lowers the IR to ONNX Runtime's ops. A value of per-token shape S becomes a tensor [batch, tokens, *S]."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from llmc.compiler.ir import Graph, Node
from llmc.compiler.structure import per_token_nodes
from llmc.compiler.weights import Weight
from llmc.targets.on_demand import OnDemandLowering
from llmc.targets.onnx.builder import MICROSOFT, OnnxBuilder
from llmc.targets.onnx.kv_cache import KvCache
from llmc.targets.weight_files import WeightFiles


@dataclass
class Lowering(OnDemandLowering[str]):
    """One ONNX graph in the making. `cache` supplies what depends on the graph's interface."""

    builder: OnnxBuilder
    files: WeightFiles
    int8_activations: bool
    cache: KvCache
    half: bool = False  # chunks and heads compute in float16. Values still pass between stages as float32
    float_type: Any = field(init=False, default=np.float32)  # of the stage that is being lowered
    _per_token: set[Node] = field(init=False)

    def run(self, graph: Graph, x: str, kept_rows: Callable[[str, int], str] | None = None) -> str:
        self._per_token = per_token_nodes(graph)
        # The embedding stays in float32, because `half_safety` scales its rows only after they are looked up.
        self.float_type = np.float16 if self.half and graph.input.shape else np.float32
        if not self.in_half:
            return super().run(graph, x, kept_rows)
        cast, given = self.builder.cast, dict(self.named)
        self.named |= {name: cast(given[name], np.float16) for name in _floats(graph.further_inputs)}
        y = super().run(graph, cast(x, np.float16), kept_rows)
        made = {name: self.named[name] for name in graph.further_outputs}
        self.named = given | made | {name: cast(made[name], np.float32) for name in _floats(graph.further_outputs)}
        return cast(y, np.float32)

    @property
    def in_half(self) -> bool:
        return self.float_type is np.float16

    def positions(self) -> str:
        return self.cache.positions()

    def add(self, node: Node) -> str:
        """One kernel adds to the residual stream and takes its RMS norm."""
        inputs = [self.value(item) for item in node.inputs]
        users = self.graph.users.get(node, ())  # the parts of a decomposition are not in the graph
        norms = [user for user in users if user.op == "rms_norm" and set(user.weights) == {"weight"}]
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
        return stored if (weight.bits == 16) == self.in_half else self.builder.cast(stored, self.float_type)


def _floats(values: Mapping[str, Node]) -> list[str]:
    return [name for name, node in values.items() if node.dtype == "float"]
