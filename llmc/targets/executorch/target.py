"""The `executorch` target."""

from __future__ import annotations

import gc
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from llmc.bundle.manifest import GraphFile, TargetEntry
from llmc.bundle.ports import Interface
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Node, Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.compiler.weights import QuantizedWeight, Weight, origin
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.passes.activations import ObserveRanges, ShrinkFirstToken
from llmc.shapes import largest_cache
from llmc.targets.base import WHOLE_TOKEN, Build, Checking, Job, Target, graph_name, stage_entry
from llmc.targets.executorch import costs
from llmc.targets.executorch.delegate import Delegate
from llmc.targets.executorch.form import TIED_FILE, XNNPACK, Form, file_name
from llmc.targets.executorch.host_tables import TableFiles, host_tables, without_tables
from llmc.targets.executorch.options import DELEGATE, OPTIONS
from llmc.targets.executorch.quantization import int16_scale, peak
from llmc.targets.executorch.rules import LAYER_RULES, RULES
from llmc.targets.interface import ATTENTION_FEATURES, CACHE_TYPES, StateLayout, stage_interfaces
from llmc.units import GIB


class ExecuTorchTarget(Target):
    name = "executorch"
    packages = ("executorch",)
    cache_precisions = ("fp32", "fp16", "int8")
    own_options = OPTIONS

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        self.require_packages(extra="executorch")
        delegate = DELEGATE.of(options)
        self.form = Form.of(options.precision, delegate is not None)
        self.delegate = Delegate.find(delegate, self.form) if delegate else None

    @property
    def computes(self) -> str:
        precision = self.options.precision
        weights = f"int{precision.weight_bits} weights"
        arithmetic = {
            "static int16": f"{weights}; activations are rounded to calibrated int16 grids between ops",
            "dynamic int8": f"{weights}; matrix products take int8, scaled on the fly per token; the rest is float32",
            "float": "float16 weights, widened to float32" if precision == Precision.FP16 else "float32",
        }
        kernels = {
            "xnnpack": "delegated to XNNPACK",
            "portable": f"ops run in float32 on the portable kernels, slowly: -p A8W{precision.weight_bits} is fast",
            "delegate": "the delegate decides what its parts compute in",
        }
        return f"{arithmetic[self.form.activations]}; {kernels[self.form.kernels]}"

    def capabilities(self) -> Capabilities:
        dynamic = not self.form.static
        return Capabilities(
            ops=frozenset({"input", *RULES, *(LAYER_RULES if self.form.kernels == "xnnpack" else ())}),
            groups={4: (64, 32, 128, 256, None) if dynamic else (None,), 8: (None,)},
            signed_scales=False,
            bfloat16_scales=dynamic,
            short_groups=False,
            static_activations=self.form.static,
            features=ATTENTION_FEATURES,
            max_file_bytes=2 * GIB,
        )

    def objection(self, node: Node) -> str | None:
        if self.form == Form("xnnpack", "float") and node.traits.matrices and isinstance(node.weight, QuantizedWeight):
            return "XNNPACK takes integer weights only with 8-bit activations, as in A8W8"
        if node.traits.routed and node.weight.bits == 4 and node.weight.shape[1] % 2:
            return "XNNPACK takes 4-bit experts only if their width is even"
        return None

    def state_layout(self) -> StateLayout:
        if self.form.static and not self.options.cache_precision:
            return StateLayout("int16", rings=True, shared=True, grid=_int16_grid)
        return StateLayout(CACHE_TYPES[self.options.cache_precision or "fp32"], rings=True, shared=True)

    def passes(self) -> list[Pass]:
        positions = largest_cache(self.options.shapes)
        if self.form.static:
            return [ShrinkFirstToken(positions), *self.cache_passes(), ObserveRanges(), *super().passes()]
        return [*self.cache_passes(), *super().passes()]

    def build(self, program: Program) -> Build:
        hosted = host_tables(program.with_role("embedding")[0], self._file_limit)
        tables = [TableFiles(f"table{number}", table, self._file_limit) for number, table in enumerate(hosted)]
        program = Program(tuple(without_tables(stage, hosted) for stage in program.stages))
        tied, interfaces = self._tied_parts(program), stage_interfaces(program, self.state_layout())
        entries, files = [], {}
        for stage in program.stages:
            file = self.path(file_name(stage))
            graphs = [
                GraphFile(shape.tokens, shape.cache, file, graph_name(stage, shape.tokens, shape.cache))
                for shape in stage.shapes
            ]
            entries.append(stage_entry(stage, graphs, interfaces[stage.name]))
            ports = {"inputs": interfaces[stage.name].inputs, "outputs": interfaces[stage.name].outputs}
            names: dict[str, Any] = {side: [port.name for port in listed] for side, listed in ports.items()}
            if tables and stage.role == "embedding":
                names["tables"] = [table.entry(self.name) for table in tables]
            files[file] = names | ({"data": self.path(TIED_FILE)} if tied and stage.role != "chunk" else {})
        # Starting a worker takes longer than lowering a slice of the head, so those share one.
        ends = [stage for stage in program.stages if stage.role != "chunk"]
        jobs = [self._job(stage.name, [stage], interfaces, ()) for stage in program.with_role("chunk")]
        jobs.append(self._job("embedding and head", ends, interfaces, tied))
        jobs += [job for table in tables for job in table.jobs()]
        settings = {"files": files, "backends": [XNNPACK] if self.form.kernels == "xnnpack" else []}
        return Build(TargetEntry("executorch", self.computes, "returned", entries, settings=settings), jobs)

    def input_files(self) -> list[Path]:
        return [self.delegate.file] if self.delegate and self.delegate.file else []

    def complete(self, program: Program, build: Build, bundle: Path) -> Build:
        """Records which backends the user's partitioner delegated to, which is known only once the files exist."""
        if self.delegate:
            from llmc.targets.executorch.partitioned import backends_of

            backends = sorted({name for file in (bundle / self.name).glob("*.pte") for name in backends_of(file)})
            build = replace(build, entry=replace(build.entry, settings=build.entry.settings | {"backends": backends}))
        return super().complete(program, build, bundle)

    def checking_for(self, program: Program, build: Build) -> Checking:
        if self.delegate:
            from llmc.runtime.engines.executorch import missing_backends

            if problem := missing_backends(build.entry.settings["backends"]):
                return replace(self.checking(), runs=False, note=f"{problem} The files were only compiled.")
        return self.checking()

    def checking(self) -> Checking:
        tolerance = {"static int16": 0.1, "dynamic int8": 0.15, "float": 0.001}[self.form.activations]
        if self.form.static:
            # The portable kernels decode every weight at every step, so the probe is kept short.
            note = "" if self.delegate else "Run on the portable kernels, which round to int16 and compute in float32."
            return Checking(tolerance, max_tokens=64, note=note)
        return Checking(tolerance, int8_block=WHOLE_TOKEN if self.form.activations == "dynamic int8" else 0)

    def engine_memory(self, stage: Stage) -> int:
        hosted = host_tables(stage, self._file_limit) if stage.role == "embedding" else []
        return costs.running_memory(without_tables(stage, hosted), self.form)

    def checking_seconds(self, program: Program) -> float:
        return costs.portable_checking_seconds(program) if self.form.static else 0.0

    def warnings(self) -> list[str]:
        if self.form.kernels != "portable":
            return []
        return [
            f"At {self.options.precision} with no --delegate, the executorch target runs on ExecuTorch's portable "
            "kernels, which are too slow to use: they decode every weight at every step. "
            f"For a CPU, use -p A8W{self.options.precision.weight_bits}, which runs on XNNPACK."
        ]

    @property
    def _file_limit(self) -> int:
        return self.capabilities().max_file_bytes or sys.maxsize

    def _job(
        self, name: str, stages: Sequence[Stage], interfaces: Mapping[str, Interface], tied: Sequence[Weight]
    ) -> Job:
        stored: dict[Weight | str, int] = {stage.name: costs.weight_bytes(stage, self.form, tied) for stage in stages}
        return Job(
            name,
            partial(_write, [(stage, interfaces[stage.name]) for stage in stages], self.form, tied, self.delegate),
            makes=(*map(file_name, stages), *([TIED_FILE] if tied else [])),
            isolated=True,
            memory=max(costs.lowering_memory(stage, self.form) for stage in stages),
            size=sum(stored.values()) + sum(costs.graph_bytes(stage, self.form) for stage in stages),
            work=costs.STARTING_SECONDS + sum(costs.lowering_seconds(stage, self.form) for stage in stages),
            stored=stored,
        )

    def _tied_parts(self, program: Program) -> list[Weight]:
        """Returns the head's matrices if they are tied to the embedding and stored in the same layout, or else []."""
        tables = [node.weight for node in program.with_role("embedding")[0].graph.find("embedding")]
        parts = [stage.graph.find("linear")[0].weight for stage in program.with_role("head")]
        table = origin(parts[0])[0]
        same_bytes = self.form.kernels == "portable" or (self.form.kernels == "xnnpack" and table.bits != 4)
        return parts if same_bytes and table in tables and sum(part.rows for part in parts) == table.rows else []


def _int16_grid(source: Node) -> tuple[float, int]:
    return int16_scale(peak(source)), 0


def _write(
    stages: Sequence[tuple[Stage, Interface]],
    form: Form,
    tied: Sequence[Weight],
    delegate: Delegate | None,
    folder: Path,
) -> None:
    # The import creates millions of long-lived objects, which the garbage collector would scan repeatedly.
    gc.disable()
    try:
        from llmc.targets.executorch.files import write_stage

        gc.freeze()
        gc.enable()
        for stage, interface in stages:
            write_stage(stage, interface, form, tied, delegate, folder)
            gc.collect()  # graphs have reference cycles that keep their weights alive
    finally:
        gc.unfreeze()
        gc.enable()
