"""What the manifest says about how a bundle was made."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llmc.bundle.manifest import FileEntry, Manifest, SourceModel, TargetEntry
from llmc.bundle.towers import other_towers
from llmc.compiler.structure import matrix_nodes, position_switch
from llmc.compiler.weights import QuantizedWeight
from llmc.compiler.work_cache import digest
from llmc.exporter.calibration_set import DEFAULT_WINDOW
from llmc.exporter.compilation import Compilation, Lowered
from llmc.exporter.custom_passes.description import described
from llmc.exporter.planning.preparation import Preparation
from llmc.inputs.calibration_sources import calibration_paths, shipped_sets
from llmc.inputs.options import ExportOptions
from llmc.inputs.target_options import Catalog, Option
from llmc.runtime.self_test.probe import PROBE_NAME
from llmc.targets.base import Target
from llmc.version import __version__


def make_manifest(
    folder: Path,
    options: ExportOptions,
    prepared: Preparation,
    compiled: Compilation,
    file_digest: Callable[[Path], str],
) -> Manifest:
    files = _file_entries(folder)
    checkpoint, graph = prepared.model.checkpoint, compiled.quantized.graph
    sources = [checkpoint.config_file, *checkpoint.weight_files]
    model = SourceModel(
        name=checkpoint.name,
        model_type=prepared.model.source.model_type,
        revision=checkpoint.revision,
        files={path.relative_to(checkpoint.folder).as_posix(): file_digest(path) for path in sources},
        layers=len(graph.layers),
        hidden_size=graph.find("embedding")[0].size,
        vocab_size=graph.output.size,
        parameters=prepared.model.trace.parameters,
        dropped_towers=other_towers(checkpoint.config),
    )
    return Manifest(
        model=model,
        precision=str(options.precision),
        shapes=prepared.plan.shapes,
        targets={item.target.name: _target_entry(item) for item in compiled.lowered},
        recipe=_resolved_recipe(options, prepared, compiled, file_digest),
        versions=_versions(prepared.targets),
        files=files,
        position_switch=position_switch(compiled.lowered[0].program),
        adapters=prepared.model.adapters.entries(file_digest),
    )


def with_probes(folder: Path, manifest: Manifest) -> Manifest:
    """Returns the manifest with the self-test's probes listed, which the closing check wrote after it."""
    probes = (f"{name}/{PROBE_NAME}" for name in manifest.targets)
    return replace(manifest, files=manifest.files | {name: _entry(folder / name) for name in probes})


def _target_entry(item: Lowered) -> TargetEntry:
    entry, jobs = item.build.entry, item.build.jobs
    tables = [{**table, "file": item.target.path(table["file"])} for job in jobs for table in job.mapped_tables]
    return replace(entry, settings=entry.settings | {"mapped_tables": tables}) if tables else entry


def _resolved_recipe(
    options: ExportOptions, prepared: Preparation, compiled: Compilation, file_digest: Callable[[Path], str]
) -> dict[str, Any]:
    """Returns the options that affect the artifacts. A file is recorded by name and hash, never by path."""

    def file(path: str | Path) -> Any:
        name = Path(path).name
        return {"name": name, "sha256": file_digest(Path(path))} if Path(path).is_file() else name

    def calibration(source: str) -> Any:
        if source.lower() in shipped_sets() or not Path(source).is_dir():
            return file(source)
        paths = (path for path in calibration_paths(source) if path.is_file())
        digests = {path.relative_to(source).as_posix(): file_digest(path) for path in paths}
        return {"name": Path(source).resolve().name, "sha256": digest(sorted(digests.items()))}

    def declared(option: Option) -> Any:
        return file(option.of(options)) if option.file(options) else described(option.of(options))

    matrices = [node.weight for node in matrix_nodes(compiled.quantized) if node.layer is not None]
    grids = [item.grid for item in matrices if isinstance(item, QuantizedWeight)]
    sizes = Counter(grid.group_size or "channel" for grid in grids if grid.bits == options.precision.weight_bits)
    rotation = prepared.context.findings.get("rotation", {})
    recipe: dict[str, Any] = {
        "model": prepared.plan.model,
        "targets": list(options.targets),
        "precision": str(options.precision),
        "method": options.resolved_method,
        "group_size": options.group_size or next((size for size, _ in sizes.most_common(1)), None),
        "rotate": bool(rotation.get("residual") or rotation.get("online")),
        "refine": options.refine,
        "requantize": options.requantize,
        "adapters": {name: path.resolve().name for name, path in options.adapters.items()},
        "merge_adapter": options.merge_adapter and options.merge_adapter.resolve().name,
        "max_size": options.max_size,
        "chunks": options.chunks,
        "shapes": [str(shape) for shape in options.shapes],
        "context": options.context,
        "cache_precision": options.cache_precision,
        "socs": list(options.socs),
        **{name: declared(option) for name, option in Catalog(options.targets).options.items()},
        "overrides": [{"module": pattern, **asdict(item)} for pattern, item in options.overrides.items()],
        "passes": prepared.custom.describe(),
    }
    if prepared.plan.calibration_tokens:
        recipe |= {
            "calibration": calibration(options.calibration),
            "calibration_tokens": prepared.plan.calibration_tokens,
            "calibration_window": options.calibration_window or DEFAULT_WINDOW,
            "preformatter": options.preformatter and file(options.preformatter),
        }
    return recipe


def _versions(targets: Sequence[Target]) -> dict[str, str]:
    packages = ["torch", "transformers", *(name for target in targets for name in target.packages)]
    tools = {name: found for target in targets for name, found in target.tool_versions().items()}
    return {"llmc": __version__, **{name: version(name) for name in packages}, **tools}


def _file_entries(folder: Path) -> dict[str, FileEntry]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor(2) as pool:
        return dict(zip((path.relative_to(folder).as_posix() for path in files), pool.map(_entry, files), strict=True))


def _entry(path: Path) -> FileEntry:
    with path.open("rb") as file:
        return FileEntry(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())
