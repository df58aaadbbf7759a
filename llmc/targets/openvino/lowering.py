"""Lowers the IR to OpenVINO's ops. A value of per-token shape S becomes a tensor [batch, tokens, *S]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from llmc.compiler.ir import Node
from llmc.compiler.weights import Weight
from llmc.targets.on_demand import OnDemandLowering
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.weight_files import WeightFiles


class Cache(Protocol):
    """Supplies the positions and the KV cache, which static and stateful graphs hold differently."""

    @property
    def tokens(self) -> int | None:
        """The number of tokens in a step, or None if it is dynamic."""

    def without_padding(self, x: Value, rank: int) -> Value:
        """Returns `x` [batch, tokens, ...] with zeros for padding."""

    def last_real_rows(self, window: Value, count: int) -> Value:
        """Returns the `count` rows that end with the last real token. `window` is `count` rows, then the step's."""

    def read_state(self, node: Node, shape: Sequence[int]) -> Value:
        """Returns the node's recurrent state, [batch, *shape]."""

    def write_state(self, node: Node, value: Value) -> None: ...

    def positions(self) -> Value:
        """Returns the tokens' positions, as integers [batch, tokens]."""

    def attend(self, node: Node, query: Value, key: Value, value: Value) -> Value:
        """Returns attention over the KV cache and the step's own tokens. Tensors are [batch, heads, tokens, size]."""


@dataclass
class Lowering(OnDemandLowering[Value]):
    """The state of lowering one graph, which every rule receives."""

    builder: IrBuilder
    files: WeightFiles
    cache: Cache
    static_steps: bool = False  # the graph takes a fixed number of tokens, and more than one
    cpu_extensions: bool = False  # allows ops that can be read only once the CPU plugin is loaded

    def shaped(self, x: Value, shape: tuple[int, ...]) -> Value:
        return self.builder.reshape(x, 0, 0, *shape)

    def floats(self, weight: Weight, rank: int = 0, shape: tuple[int, ...] = ()) -> Value:
        """Returns a float weight in this shape, or in its own with leading axes of 1 up to `rank`."""
        shape = shape or (1,) * (rank - len(weight.shape)) + weight.shape
        stored = self.builder.stored(self.files.regions(weight)[0], shape)
        return self.builder.decompress(stored) if weight.bits == 16 else stored

    def rows(self, table: Weight, indices: Value) -> Value:
        """Returns rows of a float table. Only the rows are converted to float32, never the whole table."""
        rows = self.builder.gather(self.builder.stored(self.files.regions(table)[0]), indices)
        return self.builder.convert(rows, "f32") if table.bits == 16 else rows
