"""Builds a bundle beside its final place, so that it appears whole or not at all."""

from __future__ import annotations

import ctypes
import glob
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from llmc.bundle.folder import is_bundle
from llmc.errors import InputError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_destination(output: Path, force: bool) -> None:
    if not output.exists():
        parent = existing_ancestor(output)
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f"Cannot create {output}: {parent} is no folder that you can write. Choose another -o.")
    elif Path.cwd().is_relative_to(output.resolve()):
        raise InputError(f"{output} holds the working folder, which a bundle cannot replace. Name a folder inside it.")
    elif is_bundle(output):
        if not force:
            raise InputError(f"{output} already holds a bundle. Pass --force to replace it, or choose another -o.")
    elif not output.is_dir() or any(output.iterdir()):
        raise InputError(f"{output} exists and is not a bundle, so llmc will not replace it. Choose another -o.")


def existing_ancestor(path: Path) -> Path:
    return next(folder for folder in (path.resolve(), *path.resolve().parents) if folder.exists())


@contextmanager
def draft_bundle(output: Path, force: bool) -> Iterator[Path]:
    """Gives a folder to fill, which becomes `output` unless the block raises."""
    output = output.resolve()
    output.parent.mkdir(parents=True, exist_ok=True)
    _sweep(output)
    work = output.with_name(f".{output.name}.llmc-{uuid.uuid4().hex[:12]}")
    with FileLock(f"{work}.lock"):
        try:
            (work / "new").mkdir(parents=True)
            yield work / "new"
            check_destination(output, force)
            _publish(work, output)
        finally:
            _remove(work, output)


def _publish(work: Path, output: Path) -> None:
    if output.exists():
        if _exchange(work / "new", output):
            return
        output.rename(work / "old")
    (work / "new").rename(output)


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0


def _remove(work: Path, output: Path) -> None:
    if (work / "old").exists() and not output.exists():  # stopped between the two renames
        (work / "old").rename(output)
    shutil.rmtree(work, ignore_errors=True)
    with suppress(OSError):
        Path(f"{work}.lock").unlink()


def _sweep(output: Path) -> None:
    """Removes the drafts of killed exports. A live one holds its lock."""
    for lock in output.parent.glob(f".{glob.escape(output.name)}.llmc-{'[0-9a-f]' * 12}.lock"):
        with suppress(Timeout, OSError), FileLock(lock, blocking=False):
            _remove(lock.with_suffix(""), output)
