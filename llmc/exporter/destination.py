"""Builds a bundle in a hidden folder and then publishes it, so that a failed export changes nothing.

    WORK.lock        held for as long as the export lives
    WORK/new/        the draft
    WORK/old/        the files of the bundle that it replaces
    WORK/moves.json  the undo log, present only while files are moved one by one

WORK is beside the output, or inside it if the output is a mount point or its parent is not writable.
"""

from __future__ import annotations

import ctypes
import glob
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from llmc.bundle.folder import MANIFEST_NAME
from llmc.compiler.full_disk import WrittenFolder, naming_full_disk
from llmc.exporter.output_folder import (
    WORK_PREFIX,
    bundle_files,
    check_force,
    check_nothing_is_lost,
    other_files,
    real_path,
)

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_NEW, _OLD, _MOVES = "new", "old", "moves.json"
_PUBLISHING_LOCK = f"{WORK_PREFIX}publishing"


def output_disk(output: Path) -> WrittenFolder:
    return WrittenFolder(output, "-o")


@contextmanager
def draft_bundle(output: Path, force: bool) -> Iterator[Path]:
    """Yields a folder to fill. Unless the block raises, its files then replace those of the bundle in `output`."""
    disk, output = output_disk(output), real_path(output)
    with naming_full_disk(disk):
        output.parent.mkdir(parents=True, exist_ok=True)
        sweep_drafts(output)
        work = _work_folder(output)
        lock = FileLock(f"{work}.lock").acquire()
    with lock:
        try:
            with naming_full_disk(disk):
                (work / _NEW).mkdir(parents=True)
            yield work / _NEW
            with naming_full_disk(disk):
                _publish(work, output, force)
        finally:
            _remove(work, output)


def sweep_drafts(output: Path) -> None:
    """Removes the drafts of killed exports, and rolls back a half-published one. Live exports hold their locks."""
    output, name = real_path(output), f"{WORK_PREFIX}{'[0-9a-f]' * 12}.lock"
    with suppress(OSError):
        for lock in [*output.parent.glob(f".{glob.escape(output.name)}{name}"), *output.glob(name)]:
            with suppress(Timeout, OSError), FileLock(lock, blocking=False):
                _remove(lock.with_suffix(""), output)
        if (publishing := output / _PUBLISHING_LOCK).exists():
            with FileLock(publishing, blocking=False):
                publishing.unlink()


def _work_folder(output: Path) -> Path:
    name = f"{WORK_PREFIX}{uuid.uuid4().hex[:12]}"
    beside, inside = output.with_name(f".{output.name}{name}"), output / name
    if not output.exists():
        return beside
    # Try a rename to see whether both are on one mount: a bind mount looks like any other folder.
    inside.mkdir()
    try:
        inside.rename(beside).rmdir()
    except OSError:
        inside.rmdir()
        return inside
    return beside


def _publish(work: Path, output: Path, force: bool) -> None:
    draft = work / _NEW
    if not output.exists():
        draft.rename(output)
        return
    check_force(output, force)
    old = bundle_files(output)
    if old and not other_files(output, old):
        shutil.copymode(output, draft)
        if _exchange(draft, output):
            return
    new = [path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file()]
    with FileLock(output / _PUBLISHING_LOCK):
        try:
            check_force(output, force)
            check_nothing_is_lost(output, new)
            _move_one_by_one(work, output, sorted(bundle_files(output)), sorted(new))
        finally:
            with suppress(OSError):
                (output / _PUBLISHING_LOCK).unlink()


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders atomically. Returns False if the system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0


def _move_one_by_one(work: Path, output: Path, old: list[str], new: list[str]) -> None:
    """Replaces the bundle file by file. The manifest goes out first and in last, so a mixed bundle never opens."""
    (work / _MOVES).write_text(json.dumps({_OLD: old, _NEW: new}))
    for name in sorted(old, key=lambda name: name != MANIFEST_NAME):
        _move(name, output, work / _OLD)
    for name in sorted(new, key=lambda name: name == MANIFEST_NAME):
        _move(name, work / _NEW, output)
    (work / _MOVES).unlink()


def _undo_moves(work: Path, output: Path) -> None:
    try:
        moves = json.loads((work / _MOVES).read_text())
    except (FileNotFoundError, ValueError):  # nothing was moved, or all was
        return
    if not (work / _NEW / MANIFEST_NAME).exists():  # the last move was made
        return
    for name in moves[_NEW]:
        if not (work / _NEW / name).exists() and (output / name).exists():
            _move(name, output, work / _NEW)
        _remove_empty_parents(name, output)
    for name in sorted(moves[_OLD], key=lambda name: name == MANIFEST_NAME):
        if os.path.lexists(work / _OLD / name) and not os.path.lexists(output / name):
            _move(name, work / _OLD, output)
    (work / _MOVES).unlink()


def _move(name: str, source: Path, destination: Path) -> None:
    """Moves a file from one folder to another, and removes the subfolders that this leaves empty."""
    (destination / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(destination / name)
    _remove_empty_parents(name, source)


def _remove_empty_parents(name: str, root: Path) -> None:
    with suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (root / parent).rmdir()


def _remove(work: Path, output: Path) -> None:
    _undo_moves(work, output)
    shutil.rmtree(work, ignore_errors=True)
    with suppress(OSError):
        Path(f"{work}.lock").unlink()
