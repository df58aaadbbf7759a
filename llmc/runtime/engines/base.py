"""What the runtime asks of an engine. The generation loop knows nothing else about a target."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from llmc.bundle.manifest import GraphFile, Manifest, TargetEntry


@dataclass(frozen=True)
class Port:
    shape: tuple[int, ...]
    dtype: np.dtype


class LoadedGraph(Protocol):
    """One static graph, for N tokens and a cache of M. It declares the inputs it needs, out of these:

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
        """The outputs stay valid until this graph's next run."""


class FlexibleModel(Protocol):
    """The whole model with a free token count. It owns its cache."""

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        """Feeds `ids` from position `start`, forgetting any later tokens. Returns the last `keep` rows of logits."""


class Engine(ABC):
    """Loads one target's graphs. Each engine module calls its subclass `ENGINE`."""

    def __init__(self, folder: Path, manifest: Manifest, target: TargetEntry, threads: int | None) -> None:
        self.folder = folder
        self.manifest = manifest
        self.target = target
        self.threads = threads

    @abstractmethod
    def devices(self) -> dict[str, str]:
        """The devices present, out of `cpu`, `gpu` and `npu`, each with a description for the user."""

    @abstractmethod
    def load(self, graph: GraphFile, device: str) -> LoadedGraph: ...

    def load_flexible(self) -> FlexibleModel:
        """Loads `target.flexible` on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} runs static graphs only")
