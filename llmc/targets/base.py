"""The interface that a target implements for the exporter."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from llmc.bundle import manifest
from llmc.bundle.ports import Interface, PortEntry
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Node, Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.compiler.weights import Weight
from llmc.errors import UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.inputs.target_options import Method, Option
from llmc.passes.activations import BalanceCache
from llmc.passes.staging import AssignCache, Chunk, Specialize, SplitHead
from llmc.shapes import largest_cache
from llmc.targets.interface import StateLayout, stage_interfaces

WHOLE_TOKEN = 2**31  # as `Checking.int8_block`: one scale for all of a token's values


@dataclass(frozen=True)
class Job:
    """One independent piece of lowering or compiling. It may run here, in a worker process, or on another machine.

    `run` gets a folder that holds `needs`, and writes `makes` into it. It must pickle (a `functools.partial` of a
    module-level function), and everything that affects its files must be among its arguments.
    """

    name: str  # shown to the user: "chunk0 for sm8650"
    run: Callable[[Path], None]
    makes: tuple[str, ...]
    needs: tuple[str, ...] = ()  # files that earlier jobs of the same target make
    isolated: bool = False  # a vendor's compiler: gets a process of its own and a time limit, and its result is cached
    memory: int = 0  # predicted peak: of the whole process tree if isolated, else on top of the exporter's own
    size: int = 0  # predicted bytes of `makes`
    work: float = 1.0  # rough predicted seconds, which weight the progress bar
    # A breakdown of `size`, in bytes, by weight or by the name of a row in the plan.
    stored: Mapping[Weight | str, int] = field(default_factory=dict)
    mapped_tables: Sequence[Mapping[str, Any]] = ()  # the byte ranges of large look-up tables: see `uncache_tables`


@dataclass(frozen=True)
class Build:
    """A target's manifest entry, and the jobs that write its files.

    The jobs' paths are relative to the target's folder. The entry's are relative to the bundle: see `Target.path`.
    """

    entry: manifest.TargetEntry
    jobs: Sequence[Job]


@dataclass(frozen=True)
class Checking:
    """How an export verifies the target on this machine."""

    # The largest error allowed for one stage against the interpreter on the same input, relative to the stage's update.
    tolerance: float
    device: str = "cpu"
    max_tokens: int | None = None  # shortens the probe, for a slow engine
    note: str = ""  # what was emulated, or only compiled
    runs: bool = True  # False where nothing can be run here, and `note` says why
    # For dynamic int8 activations: the most values that share a scale. A stage over the tolerance still passes if its
    # error is within twice what that rounding causes in the interpreter.
    int8_block: int = 0
    cpu_stages: tuple[str, ...] = ()  # stages that run on the CPU, if `device` is too slow to run them all
    positions_from_mask: bool = False  # the graph derives a token's position from the number of unmasked cache slots
    # For static int16 activations: the factor by which each grid exceeds its calibrated range. A phase over the
    # tolerance passes if its error is within twice what rounding to those grids causes there in the interpreter.
    int16_headroom: float = 0


class Target(ABC):
    """A back end. Its package exports the subclass as `TARGET`, and its constructor rejects unsupported options."""

    name: ClassVar[str]
    precisions: ClassVar[tuple[Precision, ...]] = tuple(Precision)
    socs: ClassVar[tuple[str, ...]] = ()  # the chips that `--soc` may name for it
    own_options: ClassVar[Sequence[Option]] = ()  # each becomes an attribute of `options`
    own_methods: ClassVar[Sequence[Method]] = ()  # the quantizers that `--method` may name for it
    packages: ClassVar[tuple[str, ...]] = ()  # distributions whose versions the manifest records
    copies_text_files: ClassVar[bool] = False  # `finish` puts a form of the tokenizer in the target's own folder
    cache_precisions: ClassVar[tuple[str, ...]] = ()  # what `--cache-precision` may name for it
    attends_whole_cache: ClassVar[bool] = True  # a step costs as much with an empty KV cache as with a full one
    one_cache_size: ClassVar[bool] = False  # its runtime cannot move to a larger KV cache as the text grows

    def __init__(self, options: ExportOptions) -> None:
        self.options = options
        self.chosen_socs = tuple(soc for soc in options.socs if soc in self.socs)

    def require_packages(self, extra: str) -> None:
        """Raises unless all of `packages` can be imported. `extra` is the one of llmc's that installs them."""
        if missing := [name for name in self.packages if not find_spec(name.replace("-", "_"))]:
            raise UnsupportedError(
                f"Target {self.name} needs the Python package {missing[0]}, which is not installed. "
                f'Run `pip install ".[{extra}]"` in llmc\'s source folder.'
            )

    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    def read_text_files(self, folder: Path) -> None:  # noqa: B027
        """Called before planning, with the bundle's tokenizer and generation config, for graphs that depend on them."""

    def objection(self, node: Node) -> str | None:
        """Returns why the target cannot take a node whose op it supports, or None. No weight has been read yet."""
        return None

    def state_layout(self) -> StateLayout:
        """Returns how the target's graphs hold state. Pass it to `stage_interfaces` to get each stage's ports."""
        return StateLayout()

    def cache_passes(self) -> list[Pass]:
        """Returns the passes that an int8 KV cache needs. A target that offers one includes them in `passes`."""
        context = largest_cache(self.options.shapes)
        return [BalanceCache(context)] if self.options.cache_precision == "int8" else []

    def passes(self) -> list[Pass]:
        """Returns the passes that turn the quantized model into this target's stages. Override it to add others."""
        return [
            Chunk(self.options.chunks),
            SplitHead(),
            AssignCache(self.state_layout().shared),
            Specialize(self.options.shapes),
        ]

    @abstractmethod
    def build(self, program: Program) -> Build:
        """Returns the manifest entry and the jobs. Planning calls it too, so it must do no I/O and change nothing."""

    def finish(self, bundle: Path) -> None:  # noqa: B027
        """Called after the jobs, with the tokenizer files in place and before the manifest is written."""

    def complete(self, program: Program, build: Build, bundle: Path) -> Build:
        """Calls `finish` and returns the build. Override it to use the program, or to amend the entry."""
        self.finish(bundle)
        return build

    def checking_for(self, program: Program, build: Build) -> Checking:
        """Returns `checking()`. Override it where the program or the finished files decide what can be run."""
        return self.checking()

    def checking(self) -> Checking:
        bits = self.options.precision.activation_bits
        return Checking({8: 0.05, 16: 0.02, 32: 0.001}[bits], int8_block=WHOLE_TOKEN if bits == 8 else 0)

    def input_files(self) -> Sequence[Path]:
        """Returns the user's files that the target's jobs read. The export stops if one changes."""
        return ()

    def tool_versions(self) -> dict[str, str]:
        """Returns the versions of tools that are not among `packages`, for the manifest."""
        return {}

    def engine_memory(self, stage: Stage) -> int:
        """Returns the predicted bytes to load and run one static graph of the stage, excluding its KV cache."""
        return 2 * stage.weight_bytes

    def device_memory(self, stage: Stage) -> int:
        """Returns `engine_memory`. Override it where the device takes less than this machine's emulator does."""
        return self.engine_memory(stage)

    def streaming_memory(self, body: Stage) -> int | None:
        """Returns the bytes for `Engine.load_flexible_lean`, without state, if it holds only what is in use."""
        return None

    def checking_seconds(self, program: Program) -> float:
        """Returns the predicted CPU seconds that a slow engine or an emulator adds to the closing check."""
        return 0.0

    def warnings(self) -> list[str]:
        """Returns what the plan should warn of, such as a choice of options that runs slowly."""
        return []

    def text_bytes(self, text_folder: Path) -> int:
        """Returns the predicted size of what `finish` makes from the bundle's tokenizer files."""
        return sum(path.stat().st_size for path in text_folder.rglob("*")) if self.copies_text_files else 0

    def path(self, file: str) -> str:
        return f"{self.name}/{file}"


def stage_entry(
    stage: Stage, graphs: Sequence[manifest.GraphFile], interface: Interface | None = None
) -> manifest.StageEntry:
    """Returns the stage's manifest entry. Without `interface`, it has the default ports that `LoadedGraph` lists."""
    assert stage.role != "model"
    if interface is None:
        interface = stage_interfaces(Program((stage,)), StateLayout())[stage.name]
        if not interface.find("positions"):  # an engine may take positions even if no op reads them
            interface = replace(interface, inputs=[*interface.inputs, PortEntry("positions", "positions")])
    return manifest.StageEntry(stage.name, stage.role, list(graphs), interface, stage.graph.layers, stage.weight_bytes)


def graph_name(stage: Stage, tokens: int, cache: int) -> str:
    """Returns a graph's name, such as `chunk0_256t1024c` or `head1_1t`."""
    return f"{stage.name}_{tokens}t" + (f"{cache}c" if cache else "")
