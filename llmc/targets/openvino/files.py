"""The job that writes a weights file and the graphs that point into it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from llmc.compiler.ir import Program
from llmc.targets.base import Job
from llmc.targets.openvino import costs
from llmc.targets.openvino.builder import IrBuilder, Literals
from llmc.targets.weight_files import WeightFiles
from llmc.units import MIB

GraphWriter = Callable[[IrBuilder, WeightFiles], None]

_MEMORY_PER_NODE = 6000  # while one graph's text is held
_ALLOCATOR_SLACK = 16 * MIB


def ir_job(program: Program, files: WeightFiles, graphs: Mapping[str, GraphWriter], options: Mapping[str, str]) -> Job:
    """Returns the job. Its size assumes that `graphs` holds the whole model once, and each stage in each shape."""
    (weights,) = files.jobs()
    xml = sum(costs.xml_bytes(stage) * (len(stage.shapes) + 1) for stage in program.stages)
    return replace(
        weights,
        run=partial(_write, weights.run, files, graphs, options),
        makes=(*weights.makes, *graphs),
        memory=weights.memory + _ALLOCATOR_SLACK + _MEMORY_PER_NODE * len(program.find()),
        size=weights.size + xml,
    )


def _write(
    write_weights: Callable[[Path], None],
    files: WeightFiles,
    graphs: Mapping[str, GraphWriter],
    options: Mapping[str, str],
    folder: Path,
) -> None:
    write_weights(folder)
    ((weights_file, size),) = files.sizes.items()
    literals = Literals(size)
    for name, fill in graphs.items():
        builder = IrBuilder(name.removesuffix(".xml"), literals)
        fill(builder, files)
        (folder / name).write_bytes(builder.xml(options))
    with (folder / weights_file).open("ab") as output:
        output.write(literals.content)
