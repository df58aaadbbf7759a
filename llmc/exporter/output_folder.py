"""Decides whether a bundle may go into a folder, and which of the files there it may replace."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from llmc.bundle.folder import MANIFEST_NAME, REPORT_NAME, is_bundle, read_json_object
from llmc.errors import InputError

UNLISTED_FILES = (MANIFEST_NAME, REPORT_NAME, "report.html")
"""The files of a bundle that its manifest does not hash."""

WORK_PREFIX = ".llmc-"
_MADE_BY_THE_SYSTEM = ("lost+found", ".DS_Store")


def check_output(output: Path, force: bool, own_folders: Iterable[Path] = ()) -> None:
    """Raises if `output` cannot take a bundle. A folder with only `own_folders`, such as the cache, counts as empty."""
    place = real_path(output)
    if not os.path.lexists(place):
        parent = existing_ancestor(output)
        if not _is_writable_folder(parent):
            raise InputError(f"Cannot create {output}: {parent} is not a writable folder. Choose another -o.")
        return
    if Path.cwd().is_relative_to(place):
        raise InputError(f"{output} holds the working folder, which a bundle cannot replace. Name a folder inside it.")
    if place.is_dir() and not _is_writable_folder(place):
        raise InputError(f"Cannot write into {output}. Check its permissions, or choose another -o.")
    if is_bundle(place):
        check_force(output, force)
    elif not place.is_dir() or not _is_empty(place, [real_path(folder) for folder in own_folders]):
        raise InputError(f"{output} exists and is not a bundle, so llmc will not replace it. Choose another -o.")


def check_force(output: Path, force: bool) -> None:
    if is_bundle(output) and not force:
        raise InputError(f"{output} already holds a bundle. Pass --force to replace it, or choose another -o.")


def check_nothing_is_lost(output: Path, new_files: Iterable[str], inputs: Iterable[Path] = ()) -> None:
    """Raises if `new_files` would overwrite a user's file, or if an input is part of the bundle being replaced."""
    place, old = real_path(output), bundle_files(output)
    for path in inputs:
        for real in (real_path(path), real_path(path.parent) / path.name):
            if real.is_relative_to(place) and real.relative_to(place).as_posix() in old:
                raise InputError(
                    f"{path} is an input of this export, and part of the bundle that it would replace. "
                    "Copy the input elsewhere, or choose another -o."
                )
    for name in new_files:
        if obstacle := _obstacle(place, name, old):
            raise InputError(
                f"The new bundle would take the place of {output / obstacle}, which no manifest there lists, "
                "so llmc will not replace it. Move it away, or choose another -o."
            )
    for folder in {place / parent for name in (*old, *new_files) for parent in _folders_above(name)}:
        if folder.is_dir() and (not _is_writable_folder(folder) or os.path.ismount(folder)):
            raise InputError(f"Cannot move files into {folder}: it is read-only or a mount point. Choose another -o.")


def bundle_files(folder: Path) -> set[str]:
    """Returns the files in `folder` that belong to its bundle. Files inside a symlinked folder never do."""
    if not is_bundle(folder):
        return set()
    listed = read_json_object(folder / MANIFEST_NAME)["files"]
    names = {*(listed if isinstance(listed, dict) else ()), *UNLISTED_FILES}
    return names.intersection(_contents(folder, names))


def other_files(folder: Path, names: Collection[str]) -> list[str]:
    """Returns what `folder` holds besides the files `names`. A subfolder with none of them is listed as `NAME/`."""
    return [name for name in _contents(folder, names) if name not in names]


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of links


def existing_ancestor(path: Path) -> Path:
    return next(folder for folder in (real_path(path), *real_path(path).parents) if os.path.lexists(folder))


def _contents(root: Path, names: Collection[str]) -> Iterator[str]:
    """Yields the entries of `root`, descending only into folders, not symlinks, that lead to one of `names`."""
    entered = {parent for name in names for parent in _folders_above(name)}
    folders = [root]
    for folder in folders:
        for path in folder.iterdir():
            name = path.relative_to(root).as_posix()
            if path.is_symlink() or not path.is_dir():
                yield name
            elif name in entered:
                folders.append(path)
            else:
                yield f"{name}/"


def _folders_above(name: str) -> list[str]:
    """Returns `a` and `a/b` for `a/b/c`."""
    return [parent.as_posix() for parent in reversed(PurePosixPath(name).parents)][1:]


def _obstacle(place: Path, name: str, old: Collection[str]) -> str | None:
    """Returns the user's file, link or folder that is in the way of the new file `name`."""
    for parent in _folders_above(name):
        if parent in old or not os.path.lexists(place / parent):
            return None
        if (place / parent).is_symlink() or not (place / parent).is_dir():
            return parent
    return name if name not in old and os.path.lexists(place / name) else None


def _is_empty(folder: Path, own_folders: Collection[Path]) -> bool:
    return all(
        path.name in _MADE_BY_THE_SYSTEM
        or path.name.startswith(WORK_PREFIX)
        or any(own.is_relative_to(path) for own in own_folders)
        for path in folder.iterdir()
    )


def _is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.R_OK | os.W_OK | os.X_OK)
