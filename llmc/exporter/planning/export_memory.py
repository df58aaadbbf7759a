"""Predicts each phase's peak memory: the process's measured size, plus what the phase adds, computed from shapes."""

from __future__ import annotations

import sys

from llmc.compiler.calibration.costs import activation_bytes, observation_bytes
from llmc.exporter.compilation import Compilation
from llmc.exporter.jobs import jobs_memory
from llmc.exporter.planning import machine
from llmc.exporter.planning.plan import MemoryPlan
from llmc.inputs.options import ExportOptions
from llmc.passes.quantize.costs import fitting_bytes, sensitivity_bytes
from llmc.units import MIB
from llmc.verification.costs import verification_memory

# Code pages of kernels not yet touched, thread stacks, and what the allocator keeps between phases.
_SLACK = 56 * MIB
_SMALL_ENOUGH_TO_HOLD = 32 * MIB


def plan_memory(
    compiled: Compilation, options: ExportOptions, peak_so_far: int, calibration_tokens: int, mixes_precision: bool
) -> MemoryPlan:
    resident = machine.resident_memory()
    base, graph = resident + _SLACK, compiled.float_program.graph
    phases = {"tracing": max(peak_so_far, resident) + 8 * MIB}

    spill = True
    if calibration_tokens:
        working = observation_bytes(graph)
        if options.resolved_method == "gptq":
            working = max(working, fitting_bytes(graph))
        if (method := options.target_method) and method.memory:
            working = max(working, method.memory(graph))
        if mixes_precision:
            working = max(working, sensitivity_bytes(graph))
        working += working // 3  # freed blocks that the allocator cannot give back between two large matrices
        activations = activation_bytes(graph, calibration_tokens)
        room = min(options.max_memory, resident + machine.free_memory()) - base - working if options.max_memory else 0
        spill = activations > (room if options.max_memory else _SMALL_ENOUGH_TO_HOLD)
        phases["calibration"] = base + working + (0 if spill else activations)

    def writing(workers: int) -> int:
        return base + max(jobs_memory(item.build.jobs, workers, options) for item in compiled.lowered)

    workers = options.jobs or 1
    if options.jobs is None and options.max_memory:
        limit = min(options.max_memory, resident + machine.free_memory())
        workers = max((count for count in range(1, machine.usable_cores() + 1) if writing(count) <= limit), default=1)
    phases["writing"] = writing(workers)
    verification_room = min(options.max_memory or sys.maxsize, resident + machine.free_memory()) - base
    if options.verify:
        phases["verification"] = base + verification_memory(compiled.float_program, compiled.lowered, verification_room)
    return MemoryPlan(phases, resident, workers, spill, verification_room)
