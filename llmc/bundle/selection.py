"""Selects the part of a bundle that one target needs on one chip. `llmc pack` copies it, and `--max-size` counts it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from pathlib import PurePosixPath

from llmc.bundle.manifest import GraphFile, Manifest, TargetEntry
from llmc.bundle.reader import graph_paths

# These engines keep one weights file per stage, which is not needed once the stage has a compiled binary. Intel's
# portable graphs are kept: they share the weights file with the blobs, and are the fallback if a blob is rejected.
_STAGE_WEIGHTS = {"qnn": "{}.weights", "qnn_genai": "{}.weights"}
# These engines' folders have a config that names the binaries, so they cannot be packed without them.
NEEDS_ITS_BINARIES = frozenset({"qnn_genai"})


def chips_of(entry: TargetEntry) -> list[str]:
    """Returns the chips that a target was compiled for."""
    return list(dict.fromkeys([*entry.socs, *entry.compiled_for]))


def select_manifest(manifest: Manifest, target: str, chip: str | None, keep_portable: bool = False) -> Manifest:
    """Returns the manifest reduced to one target and one chip's binaries. With `chip` None, no binaries are kept."""
    entry, others = manifest.targets[target], manifest.targets.keys() - {target}
    names = [name for name in manifest.files if name.partition("/")[0] not in others]
    files = {name: manifest.files[name] for name in select_files(entry, names, chip, keep_portable)}
    return replace(manifest, targets={target: _select_entry(entry, chip, keep_portable)}, files=files, migrated_from=0)


def select_files(entry: TargetEntry, names: Iterable[str], chip: str | None, keep_portable: bool = False) -> list[str]:
    """Returns those of `names` that the target needs on `chip`.

    A file belongs to a chip if one of its folders, or a dot-separated part of its name, is the chip's name.
    """
    selected = _select_entry(entry, chip, keep_portable)
    named, other_chips = set(graph_paths(selected)), set(chips_of(entry)) - {chip}
    needless = set(graph_paths(entry))
    for stage in selected.stages:
        if entry.engine in _STAGE_WEIGHTS and not any(graph.portable for graph in stage.graphs):
            folder = PurePosixPath(stage.graphs[0].file).parent
            needless.add(str(folder / _STAGE_WEIGHTS[entry.engine].format(stage.name)))

    def needed(name: str) -> bool:
        *folders, file = name.split("/")
        return name in named or (name not in needless and other_chips.isdisjoint([*folders, *file.split(".")]))

    return list(filter(needed, names))


def _select_entry(entry: TargetEntry, chip: str | None, keep_portable: bool) -> TargetEntry:
    def select(graph: GraphFile) -> GraphFile:
        if chip is None or chip not in graph.compiled:
            return replace(graph, compiled={})
        portable = keep_portable or entry.engine not in _STAGE_WEIGHTS
        binary = graph.compiled[chip]
        return replace(graph, file=graph.file if portable else binary, compiled={chip: binary})

    def own(binaries: dict[str, str]) -> dict[str, str]:
        return {soc: path for soc, path in binaries.items() if soc == chip}

    stages = [replace(stage, graphs=list(map(select, stage.graphs))) for stage in entry.stages]
    functions = {name: replace(item, compiled=own(item.compiled)) for name, item in entry.functions.items()}
    return replace(entry, stages=stages, socs=[chip] if chip else [], functions=functions, compiled=own(entry.compiled))
