"""The `executorch` target."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.compiler.weights import Weight, origin
from llmc.errors import UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.passes.activations import ObserveRanges, ShrinkFirstToken
from llmc.runtime.manifest import GraphFile, TargetEntry
from llmc.targets.base import Build, Checking, Job, Target, graph_name, stage_entry
from llmc.targets.executorch.delegate import Delegate
from llmc.targets.executorch.form import TIED_FILE, Form, file_name, input_names, output_names
from llmc.targets.executorch.lowering import RULES
from llmc.units import GIB


class ExecuTorchTarget(Target):
    name = "executorch"
    packages = ("executorch",)

    def __init__(self, options: ExportOptions) -> None:
        super().__init__(options)
        if find_spec("executorch") is None:
            raise UnsupportedError(
                "Target executorch needs the Python package executorch, which is not installed. "
                'Run `pip install ".[executorch]"` in llmc\'s source folder.'
            )
        self.form = Form.of(options.precision, options.delegate is not None)
        self.delegate = Delegate.find(options.delegate) if options.delegate else None

    @property
    def computes(self) -> str:
        bits = self.options.precision.weight_bits
        return str(bits)

    def capabilities(self) -> Capabilities:
        dynamic = not self.form.static
        return Capabilities(
            ops=frozenset(RULES),
            groups={4: (64, 32, 128, 256, None) if dynamic else (None,), 8: (None,)},
            signed_scales=False,
            bfloat16_scales=dynamic,
            short_groups=False,
            static_activations=self.form.static,
            max_file_bytes=2 * GIB,
        )

    def passes(self) -> list[Pass]:
        positions = max(shape.cache for shape in self.options.shapes)
        static = [ShrinkFirstToken(positions), ObserveRanges()] if self.form.static else []
        return [*static, *super().passes()]

    def build(self, program: Program) -> Build:
        tied = self._tied_parts(program)
        entries, files = [], {}
        for stage in program.stages:
            file = self.path(file_name(stage))
            graphs = [
                GraphFile(shape.tokens, shape.cache, file, graph_name(stage, shape.tokens, shape.cache))
                for shape in stage.shapes
            ]
            entries.append(stage_entry(stage, graphs))
            data = {"data": self.path(TIED_FILE)} if tied and stage.role != "chunk" else {}
            files[file] = {"inputs": input_names(stage), "outputs": output_names(stage), **data}
        ends = [stage for stage in program.stages if stage.role != "chunk"]
        jobs = [self._job(stage.name, [stage], ()) for stage in program.with_role("chunk")]
        jobs.append(self._job("embedding and head", ends, tied))
        return Build(TargetEntry("executorch", self.computes, "returned", entries, settings={"files": files}), jobs)

    def _job(self, name: str, stages: Sequence[Stage], tied: Sequence[Weight]) -> Job:
        return Job(
            name,
            partial(_write, stages, self.form, tied, self.delegate),
            makes=(*map(file_name, stages), *([TIED_FILE] if tied else [])),
            isolated=True,
        )

    def _tied_parts(self, program: Program) -> list[Weight]:
        """The head's matrices, if they are the embedding's table and both kernels read the same bytes."""
        tables = [node.weight for node in program.with_role("embedding")[0].graph.find("embedding")]
        parts = [stage.graph.find("linear")[0].weight for stage in program.with_role("head")]
        table = origin(parts[0])[0]
        same_bytes = self.form.kernels == "portable" or (self.form.kernels == "xnnpack" and table.bits != 4)
        return parts if same_bytes and table in tables and sum(part.rows for part in parts) == table.rows else []


def _write(
    stages: Sequence[Stage], form: Form, tied: Sequence[Weight], delegate: Delegate | None, folder: Path
) -> None:
    from llmc.targets.executorch.files import write_stage

    for stage in stages:
        write_stage(stage, form, tied, delegate, folder)
