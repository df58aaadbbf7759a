"""Writes the chunks and the embedding table. This is what the jobs run."""

from __future__ import annotations

from pathlib import Path

from llmc.compiler.weights import Weight
from llmc.targets.base import graph_name
from llmc.targets.executorch.constants import Constants
from llmc.targets.executorch.form import Form
from llmc.targets.executorch.values import Method
from llmc.targets.mediatek.method import ChunkFile, lower
from llmc.targets.mediatek.sdk import Sdk

EMBEDDING_FILE = "embedding_fp32.bin"


def write_embedding(table: Weight, folder: Path) -> None:
    with (folder / EMBEDDING_FILE).open("wb") as file:
        for start, stop in table.tiles():
            file.write(table.read_rows(start, stop).numpy().astype("<f4").tobytes())


def write_chunk(chunk: ChunkFile, form: Form, sdk: Sdk | None, folder: Path) -> None:
    if sdk:
        sdk.compile(lambda: _methods(chunk, form), folder / chunk.name)
        return
    from llmc.targets.executorch import files, vendor

    # The runner binds its own buffers to the inputs and outputs, and fails on any that the file has planned.
    planning = vendor.passes.MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    program = files.emitted(
        _methods(chunk, form), form, vendor.exir.ExecutorchBackendConfig(memory_planning_pass=planning)
    )
    with (folder / chunk.name).open("wb") as file:
        program.write_to_file(file)


def _methods(chunk: ChunkFile, form: Form) -> dict[str, Method]:
    constants = Constants()
    return {
        graph_name(chunk.stage, shape.tokens, shape.cache): lower(chunk, shape, form, constants)
        for shape in chunk.stage.shapes
    }
