"""Lowers the IR to OpenVINO's ops. A value of per-token shape S becomes a tensor [batch, tokens, *S]."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from llmc.compiler.ir import Node
from llmc.compiler.weights import Weight
from llmc.targets.on_demand import OnDemandLowering
from llmc.targets.openvino.builder import IrBuilder, Value
from llmc.targets.weight_files import WeightFiles


class Cache(Protocol):
    """How a graph learns about earlier tokens."""

    def positions(self) -> Value:
        """Integers [batch, tokens]."""

    def attend(self, node: Node, query: Value, key: Value, value: Value) -> Value:
        """The step's queries over the cache and the step's own keys and values, all with the heads first."""


@dataclass
class Lowering(OnDemandLowering[Value]):
    """One OpenVINO graph in the making. `cache` supplies what depends on the graph's interface."""

    builder: IrBuilder
    files: WeightFiles
    cache: Cache
    static_steps: bool = False  # a fixed number of tokens, above one

    def shaped(self, x: Value, shape: tuple[int, ...]) -> Value:
        return self.builder.reshape(x, 0, 0, *shape)

    def floats(self, weight: Weight, rank: int = 0) -> Value:
        """A float weight, with leading axes of 1 up to `rank`."""
        shape = (1,) * (rank - len(weight.shape)) + weight.shape
        stored = self.builder.stored(self.files.regions(weight)[0], shape)
        return self.builder.decompress(stored) if weight.bits == 16 else stored

    def rows(self, table: Weight, indices: Value) -> Value:
        """Rows of a float table. They are widened after the lookup, so the table itself never is."""
        rows = self.builder.gather(self.builder.stored(self.files.regions(table)[0]), indices)
        return self.builder.convert(rows, "f32") if table.bits == 16 else rows
