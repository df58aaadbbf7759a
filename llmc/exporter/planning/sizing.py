"""Predicts the parts of a bundle's size, and spends and enforces `--max-size`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from llmc.bundle.folder import BundleFolder
from llmc.compiler.adapters import updates_of
from llmc.compiler.weights import Weight
from llmc.errors import InputError, QualityError
from llmc.exporter.compilation import Compilation, Lowered
from llmc.exporter.planning.packed_size import packed_size, planned_packed_size
from llmc.inputs.options import ExportOptions
from llmc.units import format_size

log = logging.getLogger("llmc")

_REPORT_BYTES = 70_000
_REPORT_BYTES_PER_LAYER = 1_500
_MANIFEST_BYTES_PER_FILE = 500
_MANIFEST_BYTES_PER_UPDATE = 600  # its two ports, in a stage and in the whole model


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def common_bytes(compiled: Compilation, text_folder: Path) -> int:
    """Returns the most that a bundle holds besides its targets' folders."""
    files = sum(len(job.makes) for item in compiled.lowered for job in item.build.jobs)
    report = _REPORT_BYTES + _REPORT_BYTES_PER_LAYER * len(compiled.quantized.graph.layers)
    updates = sum(len(updates_of(item.program)) for item in compiled.lowered)
    return folder_bytes(text_folder) + report + _MANIFEST_BYTES_PER_FILE * files + _MANIFEST_BYTES_PER_UPDATE * updates


def stored_bytes(lowered: Lowered) -> dict[str, int]:
    """Returns the bytes of weights that each stage, or each file of a large table, adds to the target's folder."""
    stages, jobs = lowered.program.stages, lowered.build.jobs
    homes = {_source(weight): stage.name for stage in reversed(stages) for weight in stage.graph.weights}
    stored = [item for job in jobs for item in job.stored.items()] or [(weight, weight.nbytes) for weight in homes]
    rows = dict.fromkeys((stage.name for stage in stages), 0)
    for part, size in stored:
        name = part if isinstance(part, str) else homes.get(_source(part), stages[0].name)  # `build` may add weights
        rows[name] = rows.get(name, 0) + size
    return rows


def _source(weight: Weight) -> Weight:
    """Returns the first weight that a slice or a stack is made from."""
    while spans := getattr(weight, "spans", ()):
        weight = spans[0][0]
    return weight


def spend_max_size(
    options: ExportOptions, plain: Compilation, text_folder: Path, rehearse: Callable[[int], Compilation]
) -> tuple[int, Compilation]:
    """Returns the bytes of --max-size to spend on higher precision, and the planned compilation that spends them."""

    def largest_bundle(compiled: Compilation) -> int:
        targets = (planned_packed_size(item) + item.target.text_bytes(text_folder) for item in compiled.lowered)
        return common_bytes(compiled, text_folder) + max(targets)

    if options.max_size is None:
        return 0, plain
    room = options.max_size - largest_bundle(plain)
    if room < 0:
        raise InputError(
            f"The bundle needs up to {format_size(largest_bundle(plain))}, and --max-size is "
            f"{format_size(options.max_size)}. Raise it, or use fewer bits, a larger --group-size or fewer shapes."
        )
    if options.precision.weight_bits != 4 or options.target_method:
        return 0, plain
    if options.calibration == "none":
        log.warning("Choosing which weights get more bits needs calibration text, so --max-size is only a limit.")
        return 0, plain
    # A target may hold its weights more than once, as portable graphs and as vendor binaries.
    trial = rehearse(room)
    spent = trial.quantized.weight_bytes - plain.quantized.weight_bytes
    if not spent:
        return 0, plain
    grown = largest_bundle(trial) - largest_bundle(plain)
    if grown <= spent:
        return room, trial
    spare = room * spent // grown
    return spare, rehearse(spare)


def check_size(folder: Path, targets: Sequence[str], max_size: int | None) -> None:
    manifest = BundleFolder.open(folder).manifest
    shared = folder_bytes(folder) - sum(folder_bytes(folder / name) for name in targets)
    for name in targets:
        files = {file: entry.size for file, entry in manifest.files.items() if file.startswith(f"{name}/")}
        size = packed_size(manifest.targets[name], files)
        if max_size is not None and shared + size > max_size:
            raise QualityError(
                f"The {name} bundle came to {shared + size:,} bytes, over --max-size ({max_size:,}). "
                "Raise the limit, or use fewer bits. The finished work stays in the cache."
            )
