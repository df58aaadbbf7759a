"""The jobs that compile a stage for a chip."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from llmc.bundle.ports import Interface
from llmc.compiler.heap import release_memory
from llmc.compiler.ir import Program, Stage
from llmc.passes.merge_linears import merge_linears
from llmc.shapes import Shape
from llmc.targets.base import Job, graph_name
from llmc.targets.openvino.arithmetic import MASKED_IN_FLOAT16
from llmc.targets.openvino.files import GraphWriter, ir_job
from llmc.targets.openvino.npu import costs
from llmc.targets.openvino.npu.compiler import Compiler
from llmc.targets.openvino.static_graph import static_graph
from llmc.targets.openvino.storage import WeightsFile

_WEIGHTS = "stage.bin"


def npu_graph(stage: Stage, merged: Stage, shape: Shape, interface: Interface) -> GraphWriter:
    """Returns the writer of a static graph for the NPU.

    `merged` has the linears of one input stacked. Given two grouped matrices that read a single token, the compiler's
    time grows with the square of their height: minutes for one layer of an 8B model.
    """
    return partial(static_graph, merged if shape.tokens == 1 else stage, shape, interface, MASKED_IN_FLOAT16)


def compiled_shapes(stage: Stage) -> tuple[Shape, ...]:
    """The other graphs stay on the CPU.

    The embedding is a lookup, which the compiler would store as float16. The head's wide form serves scoring only, and
    would store the head again.
    """
    return {"chunk": stage.shapes, "head": (Shape(1, 0),)}.get(stage.role, ())


def blob_name(stage: Stage, shape: Shape, chip: str) -> str:
    return f"{chip}/{graph_name(stage, shape.tokens, shape.cache)}.blob"


def blob_job(stage: Stage, interface: Interface, chip: str, compiler: Compiler) -> Job:
    """It writes an IR of the stage alone, so it needs no copy of the bundle's weights, and is cached by itself."""
    stage = replace(stage, shapes=compiled_shapes(stage))
    return Job(
        f"{stage.name} for {chip}",
        partial(_compile, stage, interface, chip, compiler),
        makes=tuple(blob_name(stage, shape, chip) for shape in stage.shapes),
        isolated=True,
        memory=costs.memory(stage),
        size=sum(costs.size(stage, shape) for shape in stage.shapes),
        work=costs.seconds(stage) * len(stage.shapes),
    )


def _compile(stage: Stage, interface: Interface, chip: str, compiler: Compiler, folder: Path) -> None:
    shapes = {f"{graph_name(stage, shape.tokens, shape.cache)}.xml": shape for shape in stage.shapes}
    alone = Program((stage,))
    merged = alone.map_graphs(merge_linears)
    graphs = {name: npu_graph(stage, merged.stages[0], shape, interface) for name, shape in shapes.items()}
    ir_job(alone, WeightsFile(_WEIGHTS, merged, alone), graphs, {}).run(folder)
    release_memory()
    for name, shape in shapes.items():
        compiler.compile(chip, folder, name, _WEIGHTS, blob_name(stage, shape, chip))
