"""Turns a full disk into an error that names the folder.

Libraries report a full disk in many ways: as an OSError, as text in their own errors, by crashing, or not at all.
"""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from llmc.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_PROBE_BYTES = 2**18


class FullDiskError(InputError):
    """A disk, or the user's quota on it, has no room left."""


@dataclass(frozen=True)
class WrittenFolder:
    """A folder that llmc writes into."""

    path: Path
    setting: str  # the flag or environment variable that moves it
    draft: Path | None = None  # where its files are written first, if that is elsewhere

    def check_room(self, inside: Path) -> None:
        """Raise if a small file cannot be written in `inside`. Unlike free bytes, that covers quotas and inodes."""
        try:
            with tempfile.TemporaryFile(dir=inside) as file:
                file.write(os.urandom(_PROBE_BYTES))
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise _error(self) from error

    @contextmanager
    def writing(self, inside: Path) -> Iterator[None]:
        """Blame a failure in the block on this disk, if it is full. Use it inside any clean-up that frees space."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, FullDiskError):
                self.check_room(inside)
            raise


@contextmanager
def naming_full_disk(*folders: WrittenFolder) -> Iterator[None]:
    """Re-raise a disk-full error as one that names the folder, or all of `folders` if it cannot tell which."""
    try:
        yield
    except Exception as error:
        causes = list(_causes(error))
        cause = next(filter(_reports_no_room, reversed(causes)), None)
        if cause is None or any(isinstance(item, FullDiskError) for item in causes):
            raise
        names = (getattr(cause, attribute, None) for attribute in ("filename2", "filename"))
        file = next((Path(name).absolute() for name in names if isinstance(name, str | Path)), None)
        places = {(folder.draft or folder.path).absolute(): folder for folder in folders}
        holder = next((places[parent] for parent in (file.parents if file else ()) if parent in places), None)
        raise _error(*([holder] if holder else folders)) from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _reports_no_room(error: BaseException) -> bool:
    return getattr(error, "errno", None) in _NO_ROOM or any(os.strerror(code) in str(error) for code in _NO_ROOM)


def _error(*folders: WrittenFolder) -> FullDiskError:
    places = " or ".join(str(folder.path) for folder in folders)
    settings = " or ".join(folder.setting for folder in folders)
    return FullDiskError(
        f"The disk filled up while writing to {places}. "
        f"Free some space there, or move it to a larger disk with {settings}. Then run the command again."
    )
