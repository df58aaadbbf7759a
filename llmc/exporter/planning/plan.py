"""What an export will write and what it will need, known before any weight is read."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from llmc.errors import InputError
from llmc.exporter.compilation import Lowered
from llmc.exporter.planning import machine
from llmc.exporter.planning.packed_size import planned_probe_size
from llmc.exporter.planning.run_memory import state_bytes
from llmc.exporter.planning.sizing import stored_bytes
from llmc.units import MIB, format_memory, format_size


@dataclass(frozen=True)
class StagePlan:
    name: str
    layers: list[int]
    weight_bytes: int  # as the target stores them; a weight that stages share counts for the first


def stage_plans(lowered: Lowered) -> list[StagePlan]:
    layers = {stage.name: stage.graph.layers for stage in lowered.program.stages}
    return [StagePlan(name, layers.get(name, []), size) for name, size in stored_bytes(lowered).items()]


@dataclass(frozen=True)
class TargetPlan:
    """`stages` and `other_bytes` add up to `size`."""

    name: str
    computes: str
    size: int
    stages: list[StagePlan]
    other_bytes: dict[str, int]
    warnings: list[str]
    state_bytes: int  # with a full cache
    run_memory: int  # all that running takes, the state included

    @classmethod
    def of(cls, lowered: Lowered, text_folder: Path) -> TargetPlan:
        target, stages = lowered.target, stage_plans(lowered)
        binaries = sum(job.size for job in lowered.build.jobs if job.isolated and not job.stored)
        graphs = lowered.size - binaries - sum(stage.weight_bytes for stage in stages)
        other = {"graphs": graphs, "binaries": binaries, "tokenizer": target.text_bytes(text_folder)}
        other["self-test"] = planned_probe_size(lowered)
        size = lowered.size + other["tokenizer"] + other["self-test"]
        listed = {name: part for name, part in other.items() if part}
        entry = lowered.build.entry
        state = state_bytes(target, lowered.program, entry)
        return cls(target.name, entry.computes, size, stages, listed, target.warnings(), state, entry.run_memory)


@dataclass(frozen=True)
class MemoryPlan:
    """The predicted resident bytes of llmc and its child processes, and the settings chosen to fit them."""

    phases: dict[str, int]
    at_start: int
    workers: int
    spill: bool  # calibration keeps its activations on disk
    verification_room: int  # what verification may add, which decides whether it runs a model whole

    @property
    def peak(self) -> int:
        return max(self.phases.values())


@dataclass(frozen=True)
class Plan:
    model: str
    layers: int
    parameters: int
    precision: str
    method: str
    shapes: list[str]
    calibration_tokens: int
    output: Path
    targets: list[TargetPlan]
    bundle_bytes: int
    cache_bytes: int
    download_bytes: int
    memory: MemoryPlan
    max_memory: int | None
    spare_bytes: int  # the bytes left under --max-size, to spend on higher precision
    phase_seconds: dict[str, float] = field(default_factory=dict)
    quantized_source: str = ""  # what happens to a checkpoint that is already quantized

    @property
    def seconds(self) -> float:
        """Returns the estimated time with an empty work cache, excluding any download."""
        return round(sum(self.phase_seconds.values()), 1)

    @property
    def peak_memory(self) -> int:
        return self.memory.peak

    @property
    def disk_bytes(self) -> int:
        return self.bundle_bytes + self.cache_bytes + self.download_bytes

    def to_json(self) -> dict[str, Any]:
        totals = {"peak_memory": self.peak_memory, "disk_bytes": self.disk_bytes, "seconds": self.seconds}
        return {**asdict(self), "output": str(self.output), **totals}

    def check_budget(self) -> None:
        if self.max_memory is not None and self.peak_memory > self.max_memory:
            raise InputError(
                f"{self._need()}, and --max-memory is {format_memory(self.max_memory)}. "
                f"Raise it to {-(-self.peak_memory // (10 * MIB)) * 10 + 10}MiB{self._ways_to_need_less()}."
            )

    def check_machine(self, cache_folder: Path, download_folder: Path) -> None:
        free = machine.free_memory() + machine.resident_memory()
        if self.peak_memory > free:
            raise InputError(
                f"{self._need()}, and only {format_memory(free)} is free on this machine or in its container. "
                f"Free some memory{self._ways_to_need_less()}."
            )
        uses = {
            "the bundle (-o)": (self.output, self.bundle_bytes),
            "the cache (LLMC_CACHE)": (cache_folder, self.cache_bytes),
            "the download (HF_HOME)": (download_folder, self.download_bytes),
        }
        for path, _ in uses.values():
            sharing = {use: size for use, (other, size) in uses.items() if size and machine.same_disk(path, other)}
            if sum(sharing.values()) > (room := machine.free_disk(path)):
                raise InputError(
                    f"This export needs {format_size(sum(sharing.values()))} of disk for {' and '.join(sharing)}, and "
                    f"{path} has {format_size(room)} free. Free some space, or move one of them to another disk."
                )

    def _largest_phase(self) -> str:
        return max(self.memory.phases, key=self.memory.phases.__getitem__)

    def _need(self) -> str:
        return f"This export needs {format_memory(self.peak_memory)} of memory, for {self._largest_phase()}"

    def _ways_to_need_less(self) -> str:
        ways = {
            "calibration": ", or use --method rtn",
            "writing": ", or use fewer --jobs" if self.memory.workers > 1 else ", or use more --chunks",
            "verification": ", or use more --chunks, or --no-verify",
        }
        return ways.get(self._largest_phase(), "") if self.peak_memory > 1.2 * self.memory.at_start else ""
