"""The interface that an engine implements. The generation loop knows nothing else about a target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from llmc.bundle.manifest import GraphFile, Manifest, TargetEntry
from llmc.bundle.ports import Interface
from llmc.errors import InputError
from llmc.runtime.adapters import BASE_MODEL, Tensors, check_adapter, read_safetensors
from llmc.runtime.arrays import Port, aligned_zeros
from llmc.runtime.state.base import Resumable

__all__ = ["Engine", "FlexibleModel", "LoadedGraph", "Port"]


class LoadedGraph(Protocol):
    """One static graph, for N tokens and a cache of M. Its stage's `interface` gives each port's role.

    `inputs` lists those of the declared inputs that the graph takes, with their shapes and types. docs/bundle.md
    describes the roles. Unless a target declares other ports, they are these:

    ids          int [N]
    hidden       float [N, width], from the stage before
    positions    int [N], consecutive and below M
    mask         float [N, M + N], 1 where a token may look: the cache's M slots, then the step's own N tokens
    mask_W       the same, for layers with a sliding window of W positions
    past_key_I   [1, heads, M, size] in any dtype, and `past_value_I` likewise, for cache slot I

    It returns `hidden`, or `logits` [N, slice] from a head. With the `in_place` cache form it writes into the
    `past_*` arrays; with `returned` it gives `new_key_I` and `new_value_I` [1, heads, N, size] for the caller to store.
    """

    inputs: Mapping[str, Port]

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Returns the outputs by name. They stay valid until this graph's next run."""


class FlexibleModel(Protocol):
    """The whole model with a dynamic token count. It owns its state, and must implement only `run`.

    Set `rewinds_exactly` to False if a step after a rewind rounds otherwise than in a fresh session.
    """

    states: Mapping[str, Resumable]  # for saving a session, and for rewinding ring and recurrent states
    position_offset: int  # set before each step if the manifest has a `position_switch`

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        """Feeds `ids` from position `start`, forgetting any later tokens. Returns the last `keep` rows of logits."""

    def bind_adapter(self, tensors: Tensors) -> None:
        """Makes later steps use these factors, in a model that starts with none. Only called if there are adapters."""


class Engine(ABC):
    """Loads one target's graphs. Each engine module calls its subclass `ENGINE`."""

    checks_drafts = True  # whether a step of its flexible graph can return several tokens' logits, to verify a draft
    same_bits = False  # whether a token's logits are the same however the tokens are grouped into steps
    adapter_name: str | None = None
    adapter: Tensors = BASE_MODEL  # the factors that graphs are given at their next step

    def __init__(self, folder: Path, manifest: Manifest, target: TargetEntry, threads: int | None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.target = target
        self.threads = threads

    @abstractmethod
    def devices(self) -> dict[str, str]:
        """Returns the available devices (`cpu`, `gpu`, `npu`), each with a description for the user."""

    @abstractmethod
    def load(self, graph: GraphFile, device: str) -> LoadedGraph: ...

    def state_zeros(self, port: Port, device: str) -> np.ndarray:
        """Returns the memory for a static graph's state. Override it where a device reads its own kind faster."""
        return aligned_zeros(port)

    def use_adapter(self, name: str | None) -> None:
        """Loads one of the bundle's adapters, or with None none, in place of the present one."""
        if name == self.adapter_name:
            return
        check_adapter(name, self.manifest.adapter_names)
        tensors = BASE_MODEL
        if name is not None:
            path = self.folder / self.target.adapters[name]
            try:
                tensors = self.read_adapter(path)
            except Exception as error:  # a vendor's reader raises many kinds
                raise InputError(
                    f"Cannot read the adapter {path}: {error}. Copy or export the bundle again."
                ) from error
        self.adapter_name, self.adapter = name, tensors

    def read_adapter(self, path: Path) -> Tensors:
        """Returns an adapter's factors by port. Override it for a target with a file format of its own."""
        return read_safetensors(path)

    def interface_of(self, graph: GraphFile) -> Interface:
        """Returns the declared ports and states of the stage that a graph belongs to."""
        place = graph.file, graph.method
        stages = self.target.stages
        return next(stage.interface for stage in stages if place in ((item.file, item.method) for item in stage.graphs))

    def load_flexible(self) -> FlexibleModel:
        """Loads `target.flexible` on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} runs static graphs only")

    def load_flexible_lean(self) -> FlexibleModel:
        """Loads it for verification, where memory matters more than speed."""
        return self.load_flexible()

    def runs_flexible_on(self, device: str) -> bool:
        """Returns whether `target.flexible` can run on this device. If not, the static graphs are used."""
        return device == "cpu"

    def load_flexible_on(self, device: str) -> FlexibleModel:
        return self.load_flexible()
