"""`manifest.json`: the whole contract between the compiler and the runtime. Paths are relative to the bundle."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from llmc.bundle.adapters import AdapterEntry
from llmc.bundle.functions import Call, Function
from llmc.bundle.ports import Interface
from llmc.bundle.state import State
from llmc.shapes import Shape, flexible_step, largest_cache

FORMAT_VERSION = 2


@dataclass(frozen=True)
class GraphFile:
    """One static graph. `cache` is its KV cache size, which is 0 for the embedding and the head."""

    tokens: int
    cache: int
    file: str
    method: str = ""  # for files that hold several graphs
    compiled: dict[str, str] = field(default_factory=dict)  # chip -> vendor binary
    calls: list[Call] = field(default_factory=list)  # what an NPU runs in place of `file`, in order

    @property
    def portable(self) -> bool:
        """Returns False if the bundle was packed with only a chip's binary. `file` then names that binary."""
        return self.file not in self.compiled.values()


@dataclass(frozen=True)
class CacheSlot:
    """The KV cache of one attention layer."""

    index: int
    window: int = 0  # the sliding window, including the token itself; 0 is full attention


@dataclass(frozen=True)
class StageEntry:
    """The embedding, a chunk of layers, or a slice of the head, in every shape."""

    name: str
    role: Literal["embedding", "chunk", "head"]
    graphs: list[GraphFile]
    interface: Interface
    layers: list[int] = field(default_factory=list)
    weight_bytes: int = 0

    @property
    def gives_logits(self) -> bool:
        """Returns whether the stage outputs logits: it is a head slice, or a last chunk that includes the head."""
        return bool(self.interface.find("logits"))

    @property
    def caches(self) -> list[CacheSlot]:
        kept = (state for state in self.interface.states if state.kind != "recurrent")
        return list(dict.fromkeys(CacheSlot(state.slot, state.window) for state in kept))


@dataclass(frozen=True)
class TargetEntry:
    engine: str  # the module in llmc.runtime.engines that runs it
    computes: str  # a sentence on the precision that it really computes in
    cache_form: Literal["in_place", "returned", "state"]
    stages: list[StageEntry]  # in running order; empty for the stock runtimes' folders
    flexible: str = ""  # the path of the whole model's graph with a dynamic token count, which shares the weights
    settings: dict[str, Any] = field(default_factory=dict)  # for the engine
    interface: Interface = field(default_factory=Interface)  # the ports and states of `flexible`
    run_memory: int = 0  # the predicted bytes needed to run, including the state; 0 if not recorded
    socs: list[str] = field(default_factory=list)  # the chips that it was exported for
    functions: dict[str, Function] = field(default_factory=dict)  # what the graphs' `calls` name
    compiled: dict[str, str] = field(default_factory=dict)  # chip -> vendor binary of `flexible`
    adapters: dict[str, str] = field(default_factory=dict)  # name -> the file of its factors

    @property
    def compiled_for(self) -> list[str]:
        """Returns the chips that the target has binaries for."""
        compiled = [graph.compiled for stage in self.stages for graph in stage.graphs]
        compiled += [*(function.compiled for function in self.functions.values()), self.compiled]
        return list(dict.fromkeys(chip for binaries in compiled for chip in binaries))

    def paths_of(self, graph: GraphFile) -> list[str]:
        """Returns the files that any device may load for one graph, apart from weights files."""
        called = (path for call in graph.calls for path in self.functions[call.function].paths)
        return [graph.file, *graph.compiled.values(), *called]

    @property
    def portable(self) -> bool:
        return all(graph.portable for stage in self.stages for graph in stage.graphs)

    @property
    def static_states(self) -> list[State]:
        """Returns the states of all stages, listing a shared state once."""
        return list({state.name: state for stage in self.stages for state in stage.interface.states}.values())

    def state_bytes(self, context: int) -> int | None:
        """Returns the size of all states with a full KV cache, or None if the bundle does not record it."""
        forms = [[state.nbytes(context) for state in states] for states in (self.static_states, self.interface.states)]
        if not any(forms) or any(None in sizes for sizes in forms):
            return None
        return max(sum(filter(None, sizes)) for sizes in forms)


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
    migrated_from: int = 0  # the format version on disk, if the manifest was migrated from an older one
    position_switch: int = 0  # LongRoPE: a sequence longer than this reads its position tables from this row on
    adapters: list[AdapterEntry] = field(default_factory=list)

    @property
    def adapter_names(self) -> tuple[str, ...]:
        """Returns the names of the adapters that are chosen at run time."""
        return tuple(adapter.name for adapter in self.adapters if not adapter.merged)

    @property
    def static_shapes(self) -> list[Shape]:
        return [Shape.parse(text) for text in self.shapes]

    @property
    def context(self) -> int:
        """Returns the context length: the most tokens that the prompt and the reply can have together."""
        return largest_cache(self.static_shapes)

    @property
    def flexible_step(self) -> int:
        """Returns the most tokens that a flexible graph may take in one step."""
        return flexible_step(self.static_shapes)

    def position_offset(self, length: int) -> int:
        """Returns the offset added to every position of a sequence of `length` tokens. Only LongRoPE has one."""
        return self.position_switch if length > self.position_switch else 0
