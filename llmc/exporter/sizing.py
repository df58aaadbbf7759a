"""Turns `--max-size` into bytes to spend on weights, and holds the finished bundle to it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from llmc.errors import InputError, QualityError
from llmc.exporter.compilation import Compilation
from llmc.inputs.options import ExportOptions
from llmc.units import format_size

log = logging.getLogger("llmc")

_REPORT_BYTES = 70_000
_REPORT_BYTES_PER_LAYER = 1_500
_MANIFEST_BYTES_PER_FILE = 500


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def common_bytes(compiled: Compilation, text_folder: Path) -> int:
    """What a bundle holds besides its targets, at most."""
    files = sum(len(job.makes) for item in compiled.lowered for job in item.build.jobs)
    report = _REPORT_BYTES + _REPORT_BYTES_PER_LAYER * len(compiled.quantized.graph.layers)
    copies = 1 + 2 * sum(item.target.copies_text_files for item in compiled.lowered)  # a tokenizer and a detokenizer
    return copies * folder_bytes(text_folder) + report + _MANIFEST_BYTES_PER_FILE * files


def spend_max_size(
    options: ExportOptions, plain: Compilation, text_folder: Path, rehearse: Callable[[int], Compilation]
) -> tuple[int, Compilation]:
    """The bytes that more bits may take, and the planned compilation that takes them."""

    def largest_bundle(compiled: Compilation) -> int:
        return common_bytes(compiled, text_folder) + max(item.size for item in compiled.lowered)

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
        log.warning("With no calibration text nothing shows which weights matter most, so --max-size is only a limit.")
        return 0, plain
    # A target may hold its weights more than once, as portable graphs and as vendor binaries.
    trial = rehearse(room)
    spent = trial.quantized.weight_bytes - plain.quantized.weight_bytes
    grown = largest_bundle(trial) - largest_bundle(plain)
    if grown <= spent:
        return room, trial
    spare = room * spent // grown
    return spare, rehearse(spare)


def check_size(folder: Path, targets: Sequence[str], max_size: int | None) -> None:
    sizes = {name: folder_bytes(folder / name) for name in targets}
    shared = folder_bytes(folder) - sum(sizes.values())
    for name, size in sizes.items():
        if max_size is not None and shared + size > max_size:
            raise QualityError(
                f"The {name} bundle came to {shared + size:,} bytes, over --max-size ({max_size:,}). "
                "Raise the limit, or use fewer bits. The finished work stays in the cache."
            )
