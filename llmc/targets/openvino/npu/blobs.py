"""The jobs that write the functions' graphs and compile them for each chip."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from llmc.bundle.functions import Function
from llmc.targets.base import Job
from llmc.targets.openvino.npu import costs
from llmc.targets.openvino.npu.compiler import PROPERTIES, Compiler, Source
from llmc.targets.openvino.npu.folding import Folding, LoweredFunction


def function_entries(folding: Folding, chips: Sequence[str], path: Callable[[str], str]) -> dict[str, Function]:
    """Returns the functions as the manifest lists them. `path` puts the target's folder before a file's name."""
    return {
        name: Function(
            path(_graph_file(name)),
            path(_constants_file(name)),
            list(function.weights),
            {chip: path(_blob_file(name, chip)) for chip in chips},
        )
        for name, function in folding.functions.items()
    }


def graphs_job(folding: Folding) -> Job:
    content: dict[str, bytes] = {}
    for name, function in folding.functions.items():
        content |= {_graph_file(name): function.xml, _constants_file(name): function.constants}
    size = sum(map(len, content.values()))
    return Job("functions", partial(_write, content), makes=tuple(content), size=size, work=0.01)


def blob_jobs(folding: Folding, chips: Sequence[str], compiler: Compiler) -> list[Job]:
    """Returns, for each chip, a job for each kind of layer, and one for the final norm and the head.

    A job reads no weight, so its cached result also serves other models of the same architecture and ranges.
    """
    layers = [kind for kind in folding.kinds if kind.is_layer and kind.functions]
    batches = {kind.name: (kind.functions, min(kind.callers, costs.FLOAT16_VARIANTS)) for kind in layers}
    rest = {name: item for kind in folding.kinds if not kind.is_layer for name, item in kind.functions.items()}
    batches["head"] = rest, 1
    return [_blob_job(title, *batch, chip, compiler) for title, batch in batches.items() for chip in chips]


def _blob_job(
    title: str, functions: Mapping[str, LoweredFunction], variants: int, chip: str, compiler: Compiler
) -> Job:
    sources = [Source(_graph_file(name), _constants_file(name), _blob_file(name, chip)) for name in functions]
    cost = costs.compile_cost((function.graph, function.shape) for function in functions.values())
    return Job(
        f"{title} for {chip}",
        partial(compiler.compile, chip, sources, PROPERTIES),
        makes=tuple(source.blob for source in sources),
        needs=tuple(file for source in sources for file in (source.graph, source.constants)),
        isolated=True,
        memory=cost.memory,
        size=variants * cost.size,
        work=variants * cost.seconds,
    )


def _graph_file(name: str) -> str:
    return f"functions/{name}.xml"


def _constants_file(name: str) -> str:
    return f"functions/{name}.bin"


def _blob_file(name: str, chip: str) -> str:
    return f"{chip}/{name}.blob"


def _write(content: Mapping[str, bytes], folder: Path) -> None:
    for file, data in content.items():
        (folder / file).write_bytes(data)
