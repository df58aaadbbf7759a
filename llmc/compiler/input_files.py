"""Notices when a file changes while llmc is using it."""

from __future__ import annotations

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmc.errors import InputError

Stamp = tuple[int, int, int, int]


class ChangedInputError(InputError):
    """An input file was edited, replaced or removed while it was in use."""


def file_stamp(path: Path) -> Stamp | None:
    """Return a regular file's inode, size and times, or None if there is no such file.

    The change time catches a replacement that kept the modification time, as `cp -p` does, and an edit that was undone.
    """
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def check_unchanged(path: Path, stamp: Stamp) -> None:
    if (now := file_stamp(path)) != stamp:
        raise ChangedInputError(
            f"{path} {'changed' if now else 'was moved or removed'} while llmc was using it. "
            "Run the command again, and leave the file as it is until the command ends."
        )


class InputFiles:
    """The files that some work depends on. Add each one before it is first read."""

    def __init__(self) -> None:
        self._stamps: dict[Path, Stamp] = {}
        self._included: list[InputFiles] = []

    def add(self, *paths: Path) -> None:
        """Start watching these files. Paths that are no regular file, such as pipes, are skipped."""
        for path in map(Path.absolute, paths):
            if path not in self._stamps and (stamp := file_stamp(path)):
                self._stamps[path] = stamp

    def include(self, other: InputFiles) -> None:
        """Watch the files of `other` too, including those that are added to it later."""
        self._included.append(other)

    def accept_changes(self) -> None:
        """Record the files' current state, so that earlier changes no longer count."""
        self._stamps = {path: stamp for path in self._stamps if (stamp := file_stamp(path))}

    @property
    def paths(self) -> list[Path]:
        return [*self._stamps, *(path for other in self._included for path in other.paths)]

    def check(self) -> None:
        """Raise an error that names the first changed file."""
        for path, stamp in self._stamps.copy().items():  # copied, because another thread may add to it
            check_unchanged(path, stamp)
        for other in self._included:
            other.check()

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Check after the block, even if it fails: a changed file is then the likely cause."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()
