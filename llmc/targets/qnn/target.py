"""The `qnn` target."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from llmc.bundle.manifest import GraphFile, TargetEntry
from llmc.bundle.ports import Interface
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Node, Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.errors import UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.passes.activations import BalanceCache, ObserveRanges, ShrinkFirstToken
from llmc.passes.staging import Chunk
from llmc.runtime.engines.qnn_support import CHIPS, PACKAGE, is_emulated, npu_device
from llmc.shapes import Shape, largest_cache
from llmc.targets.base import Build, Checking, Job, Target, graph_name, stage_entry
from llmc.targets.interface import ATTENTION_FEATURES, StateLayout, stage_interfaces
from llmc.targets.qnn import costs
from llmc.targets.qnn.compiler import compile_binary
from llmc.targets.qnn.graph import static_graph
from llmc.targets.qnn.grids import cache_grid
from llmc.targets.qnn.options import HTP_FINALIZATION, HTP_PERFORMANCE, OPTIONS, SHARE_WEIGHTS
from llmc.targets.qnn.rules import RULES
from llmc.targets.qnn.storage import lay_out
from llmc.targets.weight_files import WeightFiles
from llmc.units import GIB

log = logging.getLogger("llmc")

_MOST_AXES = 3  # of one token's value: the NPU's tensors have at most five
_AUTO_LAYERS = 6  # the compiler's memory, and its time per layer, grow with a chunk's depth
_TOLERANCE = 0.1  # 8-bit keys and values alone put a stage a few percent from the interpreter
_CHECKED_TOKENS = 48
_EMULATOR_SECONDS = 300


class QnnTarget(Target):
    name = "qnn"
    precisions = (Precision.A16W4, Precision.A16W8)
    socs = tuple(CHIPS)
    cache_precisions = ("int8",)
    own_options = OPTIONS
    packages = ("onnx", "onnxruntime", PACKAGE)
    engine = "qnn"
    keys_shaped_as_values = False  # see `Lowering`

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        try:
            self.compiler_version = version(PACKAGE)
        except PackageNotFoundError:
            raise UnsupportedError(
                f"Target {self.name} needs Qualcomm's compiler, from the package {PACKAGE}, which is not installed. "
                'Run `pip install ".[qnn]"` in llmc\'s source folder.'
            ) from None
        self.share_weights = SHARE_WEIGHTS.of(options)
        self.finalization = HTP_FINALIZATION.of(options)
        if not self.chosen_socs:
            log.info(
                "No Qualcomm chip is named, so the device compiles the %s graphs each time it loads them. "
                "For compiled binaries, add --soc with any of: %s.",
                self.name,
                ", ".join(CHIPS),
            )

    def warnings(self) -> list[str]:
        idle = not self.share_weights and not self.chosen_socs
        return ["--no-share-weights changes nothing: without --soc, no binary is compiled."] if idle else []

    def capabilities(self) -> Capabilities:
        return Capabilities(
            ops=frozenset({"input", *RULES}),
            # Loaded from a binary, the kernel for larger groups writes past its buffer at some widths, such as 576.
            groups={4: (32, None), 8: (None,)},
            float_bits=(),
            signed_scales=False,
            stepped_scales=True,
            short_groups=False,
            static_activations=True,
            features=ATTENTION_FEATURES,
            max_file_bytes=GIB,  # a binary also holds each shape's code, and cannot pass 2 GiB
        )

    def objection(self, node: Node) -> str | None:
        if len(node.shape) > _MOST_AXES:
            return f"its {node.op} takes at most {_MOST_AXES} axes a token, not {len(node.shape)}"
        if node.op == "embedding" and node.layer is not None:
            return "it has op embedding only before the first layer"
        return None

    def state_layout(self) -> StateLayout:
        return StateLayout(
            "uint8", rings=True, shared=True, grid=cache_grid, transposed_keys=True, hidden_output="hidden_out"
        )

    def passes(self) -> list[Pass]:
        positions = largest_cache(self.options.shapes)
        staging = [
            replace(step, auto_layers=_AUTO_LAYERS) if isinstance(step, Chunk) else step for step in super().passes()
        ]
        return [ShrinkFirstToken(positions), BalanceCache(positions), ObserveRanges(), *staging]

    def interfaces(self, program: Program) -> dict[str, Interface]:
        return stage_interfaces(program, self.state_layout())

    def build(self, program: Program) -> Build:
        files, interfaces = lay_out(program), self.interfaces(program)
        jobs, stages, shared = files.jobs(), [], []
        for stage in program.stages:
            names = {shape: graph_name(stage, shape.tokens, shape.cache) for shape in stage.shapes}
            portable = {shape: f"{name}.onnx" for shape, name in names.items()}
            write = partial(_write_graphs, stage, interfaces[stage.name], portable, files, self.keys_shaped_as_values)
            size = sum(costs.graph_bytes(stage, shape) for shape in names)
            jobs.append(Job(f"{stage.name} graphs", write, tuple(portable.values()), size=size, work=0.2))

            chips = () if stage.role == "embedding" else self.chosen_socs
            binaries = {stage.name: names} if self.share_weights else {n: {s: n} for s, n in names.items()}
            jobs += [
                _compile_job(stage, files, *binary, chip, self.finalization)
                for chip in chips
                for binary in binaries.items()
            ]
            if chips and self.share_weights and len(names) > 1:
                shared.append(stage.name)
            listed = []
            for shape, name in names.items():
                compiled = {chip: self.path(f"{name}.{chip}.onnx") for chip in chips}
                listed.append(GraphFile(shape.tokens, shape.cache, self.path(portable[shape]), compiled=compiled))
            stages.append(stage_entry(stage, listed, interfaces[stage.name]))
        computes = (
            f"int{self.options.precision.weight_bits} weights; calibrated 16-bit integer activations; "
            "8-bit keys and values; the embedding is looked up on the CPU"
        )
        settings = {
            "shared_stages": shared,
            "compiler": self.compiler_version,
            "performance": HTP_PERFORMANCE.of(self.options),
            "finalization": self.finalization,
        }
        return Build(TargetEntry(self.engine, computes, "returned", stages, settings=settings), jobs)

    def checking(self) -> Checking:
        if is_emulated():
            return Checking(_TOLERANCE, "npu", _CHECKED_TOKENS, self._emulation_note())
        if npu_device():
            return Checking(_TOLERANCE, "npu", note="Run on this machine's NPU. Other chips' binaries were not run.")
        note = "This machine has no Qualcomm NPU and no emulator, so only the portable graphs ran, on the CPU."
        return Checking(_TOLERANCE, note=note)

    def checking_for(self, program: Program, build: Build) -> Checking:
        checking = self.checking()
        if not is_emulated() or not (unemulated := _too_slow_to_emulate(program)):
            return checking
        note = (
            f"{checking.note} To save time, {', '.join(unemulated)} ran as portable graphs on the CPU instead. "
            "`llmc verify --device npu` emulates every stage."
        )
        return replace(checking, note=note, cpu_stages=unemulated)

    def _emulation_note(self) -> str:
        notes = ["Checked on Qualcomm's emulator, not on a chip."]
        if not self.chosen_socs:
            notes.append("No chip was named, so there are no binaries: the portable graphs were compiled at load.")
        elif self.share_weights:
            notes.append(
                f"Binaries that share weights between shapes were only compiled, for {', '.join(self.chosen_socs)}. "
                f"The emulator cannot load them, so it ran the same graphs compiled singly for {self.chosen_socs[0]}."
            )
        else:
            first, *others = self.chosen_socs
            notes.append(f"It ran the binaries for {first}.")
            notes += [f"Those for {', '.join(others)} were only compiled."] if others else []
        return " ".join(notes)

    def checking_seconds(self, program: Program) -> float:
        skipped = _too_slow_to_emulate(program)
        emulated = [stage for stage in program.stages[1:] if is_emulated() and stage.name not in skipped]
        return sum(costs.emulator_seconds(stage, _CHECKED_TOKENS) for stage in emulated)

    def engine_memory(self, stage: Stage) -> int:
        return costs.emulator_memory(stage)

    def device_memory(self, stage: Stage) -> int:
        """Returns the size of one shape's binary, which the NPU maps. It has not been measured on a chip."""
        return costs.binary_bytes(stage, stage.shapes[:1])


def _too_slow_to_emulate(program: Program) -> tuple[str, ...]:
    """Returns the stages that do not fit the emulator's time limit. It takes minutes a token for a 3B model."""
    left, skipped = float(_EMULATOR_SECONDS), []
    for stage in program.stages[1:]:
        if (seconds := costs.emulator_seconds(stage, _CHECKED_TOKENS)) <= left:
            left -= seconds
        else:
            skipped.append(stage.name)
    return tuple(skipped)


def _write_graphs(
    stage: Stage,
    interface: Interface,
    names: Mapping[Shape, str],
    files: WeightFiles,
    keys_shaped_as_values: bool,
    folder: Path,
) -> None:
    for shape, name in names.items():
        static_graph(stage, shape, interface, files, keys_shaped_as_values).save(folder / name)


def _compile_job(
    stage: Stage, files: WeightFiles, stem: str, names: Mapping[Shape, str], chip: str, finalization: str
) -> Job:
    graphs = {f"{name}.onnx": f"{name}.{chip}.onnx" for name in names.values()}
    binary = f"{stem}.{chip}.bin"
    weights = dict.fromkeys(files.regions(weight)[0].file for weight in stage.graph.weights)
    return Job(
        f"{stem} for {chip}",
        partial(compile_binary, graphs, binary, chip, finalization=finalization),
        makes=(binary, *graphs.values()),
        needs=(*graphs, *weights),
        isolated=True,
        memory=costs.compiler_memory(stage, list(names)),
        size=costs.binary_bytes(stage, list(names)),
        work=costs.compiler_seconds(stage, list(names)),
    )
