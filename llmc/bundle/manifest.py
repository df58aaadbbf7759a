"""`manifest.json`: the whole contract between the compiler and the runtime. Paths are relative to the bundle."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from llmc.shapes import Shape

FORMAT_VERSION = 1


@dataclass(frozen=True)
class GraphFile:
    """One static graph. `cache` is 0 for a stage that holds no attention."""

    tokens: int
    cache: int
    file: str
    method: str = ""  # for files that hold several graphs
    compiled: dict[str, str] = field(default_factory=dict)  # chip -> vendor binary


@dataclass(frozen=True)
class CacheSlot:
    """The keys and values of one attention layer. The graphs' cache tensors are named after `index`."""

    index: int
    window: int = 0  # a token sees this many positions, its own included; 0 is all


@dataclass(frozen=True)
class Stage:
    """The embedding, a chunk of layers, or a slice of the head, in every shape."""

    name: str
    role: Literal["embedding", "chunk", "head"]
    graphs: list[GraphFile]
    caches: list[CacheSlot] = field(default_factory=list)
    layers: list[int] = field(default_factory=list)
    weight_bytes: int = 0


@dataclass(frozen=True)
class TargetEntry:
    engine: str  # the module in llmc.runtime.engines that runs it
    computes: str  # what it really computes in, as a sentence
    cache_form: Literal["in_place", "returned", "state"]
    stages: list[Stage]  # in running order; empty for the stock runtimes' folders
    flexible: str = ""  # the whole model with a free token count, over the same weights
    settings: dict[str, Any] = field(default_factory=dict)  # for the engine


@dataclass(frozen=True)
class FileEntry:
    size: int
    sha256: str


@dataclass(frozen=True)
class SourceModel:
    name: str  # hub id, or the folder's name
    model_type: str
    revision: str
    files: dict[str, str]  # name -> SHA-256
    layers: int
    hidden_size: int
    vocab_size: int  # rows of the head, which may exceed the tokenizer's
    parameters: int
    dropped_towers: list[str] = field(default_factory=list)  # of a multimodal model: "vision", "audio"


@dataclass(frozen=True)
class Manifest:
    model: SourceModel
    precision: str
    shapes: list[str]
    targets: dict[str, TargetEntry]
    recipe: dict[str, Any]
    versions: dict[str, str]
    files: dict[str, FileEntry]
    format_version: int = FORMAT_VERSION

    @property
    def static_shapes(self) -> list[Shape]:
        return [Shape.parse(text) for text in self.shapes]

    @property
    def context(self) -> int:
        """The most tokens that prompt and reply can hold together."""
        return max(shape.cache for shape in self.static_shapes)
