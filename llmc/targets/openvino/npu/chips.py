"""Intel's NPUs: the options, weight formats and verification of an export that names one with --soc."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from llmc.bundle.manifest import TargetEntry
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program, Stage
from llmc.errors import UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.targets.base import Checking
from llmc.targets.openvino.npu import costs
from llmc.targets.openvino.npu.compiler import Compiler
from llmc.units import MIB

CHIPS = ("npu3720", "npu4000", "npu5010")

# The compiler would accept these precisions too, and silently compute them in float16.
_INSTEAD = {Precision.FP32: Precision.FP16, Precision.A8W4: Precision.A16W4, Precision.A8W8: Precision.A16W8}
# Emulation widens every matrix at every step, so it is slow and takes much memory.
_EMULATED_WEIGHTS, _EMULATION_ROOM = 2**30, 2048 * MIB


class Npu:
    """The chosen chips and their compiler. The constructor refuses options that cannot be compiled."""

    def __init__(self, options: ExportOptions, chips: Sequence[str]) -> None:
        self.chips = chips
        self._emulation_room = options.max_memory // 2 if options.max_memory else _EMULATION_ROOM
        if nearest := _INSTEAD.get(options.precision):
            raise UnsupportedError(
                f"{chips[0]} keeps activations in float16, so it has no precision {options.precision}. "
                f"Use -p {nearest}, or leave out --soc."
            )
        if options.cache_precision == "fp32":
            raise UnsupportedError(
                f"{chips[0]} computes in float16, so it has no cache precision fp32. Use fp16 or int8."
            )
        try:
            self.compiler = Compiler.find(chips[0])
        except UnsupportedError as error:
            if not options.dry_run:
                raise
            logging.getLogger("llmc").warning("The export itself would be refused: %s", error)
            self.compiler = Compiler(None, "missing")

    def narrow(self, capabilities: Capabilities) -> Capabilities:
        """Returns what the chips can take. Each group is a matrix product of its own, so 128 is preferred."""
        return replace(
            capabilities,
            ops=capabilities.ops - {"expert_linear", "permute"},
            features=capabilities.features - {"channel_decay", "adapters"},
            groups={4: (128, 64, 32, 256, 512, 1024, None), 8: (None,)},
            float_bits=(16,),
            short_groups=False,
            half_activations=True,
            folds_layers=True,
            zero_points=False,
            normal_float_groups=() if "npu3720" in self.chips else (None,),
        )

    def emulation_memory(self, stage: Stage) -> int:
        """Returns what emulating the stage adds to the closing check's memory, or 0 if there is no room to."""
        needed = costs.emulation_memory(stage)
        return needed if needed <= self._emulation_room else 0

    def checking(self, usual: Checking, program: Program, entry: TargetEntry) -> Checking:
        """Returns a check in the plugin's CPU mode. A large model has each function emulated once, if it fits."""
        small, skipped = sum(stage.elements for stage in program.stages) <= _EMULATED_WEIGHTS, []
        emulated: set[str] = set()
        for stage, listed in zip(program.stages, entry.stages, strict=True):
            called = {call.function for graph in listed.graphs for call in graph.calls}
            if costs.emulation_memory(stage) <= self._emulation_room and (small or not called <= emulated):
                emulated |= called
            elif called:
                skipped.append(stage.name)
        note = (
            f"The blobs for {', '.join(self.chips)} were only compiled, not run. Their graphs were run in float32, "
            "by the CPU mode of OpenVINO's NPU plugin."
        )
        if skipped:
            note += (
                f" To save time and memory, {len(skipped)} of {len(entry.stages)} stages ran as portable graphs "
                "instead. `LLMC_EMULATE_NPU=1 llmc verify --device npu` emulates every stage."
            )
        return replace(usual, device="npu-on-cpu", note=note, cpu_stages=tuple(skipped))
