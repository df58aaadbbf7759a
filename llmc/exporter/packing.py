"""`llmc.pack`: copies the part of a bundle that one device needs. It imports no torch and no vendor's package."""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from pathlib import Path

from llmc.bundle.folder import MANIFEST_NAME, write_manifest
from llmc.bundle.selection import NEEDS_ITS_BINARIES, chips_of, select_manifest
from llmc.compiler.full_disk import naming_full_disk
from llmc.errors import InputError
from llmc.exporter.destination import draft_bundle, output_disk, sweep_drafts
from llmc.exporter.output_folder import check_nothing_is_lost, check_output, existing_ancestor, real_path
from llmc.runtime.bundle import Bundle
from llmc.units import format_size

NO_CHIP = "none"


def pack(
    bundle: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    target: str | None = None,
    soc: str | None = None,
    keep_portable: bool = False,
    force: bool = False,
) -> Bundle:
    """Writes a bundle with only what one target needs on one chip, and returns it.

    target         by default the one that was compiled for `soc`, or else the bundle's first
    soc            by default the target's only chip; "none" keeps the portable graphs and no binaries
    keep_portable  keeps the portable graphs beside the chip's binaries
    force          replaces a bundle that is already in `output`
    """
    source, folder = Bundle.open(bundle), Path(output).expanduser()
    target, chip = _choose(source, target, soc if soc is None else str(soc).lower(), keep_portable)
    if (keep_portable or chip is None) and not source.manifest.targets[target].portable:
        raise InputError(f"{source} was packed without its portable graphs. Pack the exported bundle instead.")
    part = replace(source, manifest=select_manifest(source.manifest, target, chip, keep_portable))
    part.check_files(hashes=False)
    _check_destination(part, folder, force)
    disk = output_disk(folder)
    with draft_bundle(folder, force) as draft, naming_full_disk(replace(disk, draft=draft)):
        _copy(part, draft)
    return Bundle.open(folder)


def _choose(source: Bundle, target: str | None, soc: str | None, keep_portable: bool) -> tuple[str, str | None]:
    """Returns the target and the chip to keep."""
    chips = {name: chips_of(entry) for name, entry in source.manifest.targets.items()}
    if target is None:
        target = next((name for name in chips if soc in chips[name]), None)
    target = source.target_name(target)
    held = chips[target]
    if (keep_portable or soc == NO_CHIP) and held and not source.manifest.targets[target].compiled_for:
        flag = "--soc" if soc == NO_CHIP else "--keep-portable"
        raise InputError(f"The {target} target's only graphs are made for {held[0]}. Leave out {flag}.")
    if soc is None and len(held) > 1:
        raise InputError(f"The {target} target was compiled for {', '.join(held)}. Choose one with --soc.")
    if soc is None:
        return target, next(iter(held), None)
    if soc == NO_CHIP:
        if held and source.manifest.targets[target].engine in NEEDS_ITS_BINARIES:
            raise InputError(
                f"The {target} folder's config names the binaries for {held[0]}. "
                "For a folder with no binaries, export without --soc."
            )
        return target, None
    if soc not in held:
        remedy = f"Choose from {', '.join(held)}" if held else "Leave out --soc"
        raise InputError(
            f"The {target} target of {source} was not compiled for {soc!r}. {remedy}, or export for that chip."
        )
    return target, soc


def _check_destination(part: Bundle, output: Path, force: bool) -> None:
    if real_path(output) == real_path(part.path):
        raise InputError(f"{output} is the bundle to pack, and packing would drop files from it. Choose another -o.")
    sweep_drafts(output)
    check_output(output, force)
    names = [MANIFEST_NAME, *part.manifest.files]
    check_nothing_is_lost(output, names, [part.path / name for name in names])
    size = sum(entry.size for entry in part.manifest.files.values())
    if size > (room := shutil.disk_usage(existing_ancestor(output)).free):
        raise InputError(
            f"The packed bundle needs {format_size(size)}, and {output} has {format_size(room)} free. "
            "Free some space, or choose another -o."
        )


def _copy(part: Bundle, draft: Path) -> None:
    try:
        for name in part.manifest.files:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(part.path / name, draft / name)
            if os.access(part.path / name, os.X_OK):  # a launch script
                (draft / name).chmod((draft / name).stat().st_mode | 0o111)
        write_manifest(draft, part.manifest)
        Bundle.open(draft).check_files()
    except (InputError, PermissionError, FileNotFoundError):
        part.check_files()  # if the source bundle is at fault, name its file instead
        raise
