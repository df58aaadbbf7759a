"""The file of a saved session: a NumPy `.npz` archive with no pickle, whose checksums show any damage."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from llmc.errors import Error, InputError

_FORMAT = "llmc session 1"
_HEADER = "header.json"
_LARGEST_HEADER = 2**25


@dataclass(frozen=True)
class Origin:
    """Identifies what computed a saved state. A session can restore only a state with its own origin."""

    model: str
    target: str
    graphs: str  # static or flexible
    files: str  # a hash of the target's files


@dataclass(frozen=True)
class Header:
    origin: Origin
    tokens: list[int]
    checkpoints: list[int]  # earlier positions at which ring and recurrent states are also stored
    adapter: str | None = None  # that the states were computed with


def write_session(path: Path, header: Header, snapshots: Iterable[tuple[int, str, np.ndarray]]) -> None:
    """Writes the session file atomically, one (position, state, snapshot) at a time."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with zipfile.ZipFile(draft, "x") as archive:
            archive.writestr(_HEADER, json.dumps({"format": _FORMAT, **asdict(header)}))
            for position, name, snapshot in snapshots:
                with archive.open(_member(position, name), "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, snapshot, allow_pickle=False)
        draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place, or free some space.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


class SavedSession:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        # Compressed members could expand without limit, and llmc writes none.
        compressed = any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist())
        if compressed or _HEADER not in archive.namelist() or archive.getinfo(_HEADER).file_size > _LARGEST_HEADER:
            raise ValueError("llmc did not write it")
        data = json.loads(archive.read(_HEADER))
        if data["format"] != _FORMAT:
            raise ValueError("another version of llmc wrote it")
        self.header = Header(Origin(**data["origin"]), data["tokens"], data["checkpoints"], data.get("adapter"))
        if not all(type(number) is int and number >= 0 for number in self.header.tokens + self.header.checkpoints):
            raise ValueError("its tokens are not whole numbers")
        if not all(0 < position <= len(self.header.tokens) for position in self.header.checkpoints):
            raise ValueError("its checkpoints lie outside its tokens")

    def read(self, position: int, name: str) -> np.ndarray:
        with self._archive.open(_member(position, name)) as file:
            snapshot = np.lib.format.read_array(file, allow_pickle=False)
            if file.read(1):  # the checksum is compared only at a member's end
                raise ValueError(f"its {name} is longer than its shape")
            return snapshot


@contextmanager
def open_session_file(path: Path, origin: Origin) -> Iterator[SavedSession]:
    """Opens a saved session, rejecting one of another origin. Errors in the `with` block are reported as damage."""
    remedy = "Name another file, or delete this one to compute it again."
    try:
        with zipfile.ZipFile(path) as archive:
            saved = SavedSession(archive)
            if difference := _difference(saved.header.origin, origin):
                raise InputError(f"{path} was saved from {difference}. {remedy}")
            yield saved
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a file that `session.save` wrote.") from error
    except Error:
        raise
    except Exception as error:  # zipfile and NumPy raise many kinds on damaged data
        raise InputError(f"{path} is damaged, or is not a saved session: {error}. {remedy}") from error


def _difference(saved: Origin, present: Origin) -> str:
    if saved.target != present.target:
        return f"the target {saved.target}, and this session runs {present.target}"
    if saved.files != present.files:
        return f"another bundle (of {saved.model})"
    if saved.graphs != present.graphs:
        return f"this bundle's {saved.graphs} graphs, and this session runs the {present.graphs} ones"
    return ""


def _member(position: int, name: str) -> str:
    return f"{position}/{name}.npy"
