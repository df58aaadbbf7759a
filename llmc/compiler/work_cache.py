"""The folder of resumable work, shared safely by any number of processes.

    entries/KIND/KEY@CODE/   record.json, and the entry's files under data/
    digests/                 the hashes of large files, remembered
    users/ID.lock            held for as long as one WorkCache is open
    users/ID/                its scratch folders, and a pin for each entry that it uses

CODE is a hash of the whole llmc package, so no key has to list the source files that it depends on.
A process that dies loses its lock, which tells the others that its folder can be deleted.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock, FileLock, Timeout

from llmc.compiler.full_disk import FullDiskError, WrittenFolder, naming_full_disk
from llmc.compiler.input_files import InputFiles, file_stamp
from llmc.compiler.package_identity import package_identity
from llmc.errors import InputError

_RECORD, _DATA = "record.json", "data"
_USER_ID = re.compile(r"[0-9a-f]{32}")
_MEMO_BYTES = 129

SOURCE_FOLDERS = "source"
"""The kind of entry that records where a local checkpoint is. It alone does not depend on CODE, so upgrades keep it."""


def digest(*parts: Any) -> str:
    """Returns the SHA-256 of values that JSON can hold. The order of a mapping's keys does not matter."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def default_root() -> Path:
    if folder := os.environ.get("LLMC_CACHE"):
        return Path(folder).expanduser()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "llmc"


@dataclass(frozen=True)
class Entry:
    kind: str
    key: str
    label: str
    size: int
    last_used: float
    """In seconds since the epoch."""
    in_use: bool


class WorkCache:
    """The work cache. Entries that this object gets or puts are safe from pruning until it is closed or collected."""

    def __init__(self, root: str | Path | None = None) -> None:
        self.root = (default_root() if root is None else Path(root)).absolute()
        self._own = self.root / "users" / uuid.uuid4().hex
        self._code = package_identity()[:16]
        self._lock = FileLock(self._own.with_suffix(".lock"), thread_local=False)
        self.disk = WrittenFolder(self.root, "LLMC_CACHE")
        self.inputs = InputFiles()  # once one of these has changed, `put` stores nothing
        self._release = weakref.finalize(self, _leave, self._own, self._lock, os.getpid())
        try:
            with suppress(FullDiskError):  # a full cache can still be listed and pruned
                self._register()
        except OSError as error:
            raise InputError(
                f"Cannot use {self.root} as the cache: {error.strerror}. Set LLMC_CACHE to a folder that you can write."
            ) from None

    def close(self) -> None:
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[WorkCache], tuple[Path]]:
        return WorkCache, (self.root,)

    def file_digest(self, path: str | Path) -> str:
        """Returns a file's SHA-256, computed again only when its size or times change."""
        path = Path(path).resolve()
        status = path.stat()
        stamp = file_stamp(path) or ()
        memo = self.root / "digests" / digest(str(path))
        with suppress(OSError, ValueError):
            value, check = memo.read_text().split()
            if check == digest(digest(*stamp), value):
                return value
        # A file written a moment ago could be written again within the same tick of the clock.
        settled = abs(time.time() - status.st_mtime) > 2
        value = _sha256(path)
        if settled and file_stamp(path) == stamp:
            with self.scratch() as folder:
                (folder / "memo").write_text(f"{value} {digest(digest(*stamp), value)}")
                (folder / "memo").replace(memo)
        return value

    def input_digest(self, path: Path) -> str:
        """Return the SHA-256 of an input file, which from now on must not change."""
        self.inputs.add(path)
        with self.inputs.checked():
            return self.file_digest(path)

    def path(self, kind: str, key: str) -> Path:
        """Returns the folder that holds an entry's files once `put` ends. Unlike `get`, this checks nothing."""
        return self._entry(kind, key) / _DATA

    def get(self, kind: str, key: str) -> Path | None:
        """Returns the folder of an entry, or None if it is missing or damaged. A damaged entry is deleted."""
        entry = self._entry(kind, key)
        self._register()
        with naming_full_disk(self.disk), self._exclusive():
            if not entry.exists():
                return None
            self._pin(entry).touch()
            identity = entry.stat().st_ino
        if _is_intact(entry):
            with suppress(OSError):
                os.utime(entry / _RECORD)
            return entry / _DATA
        with self.scratch() as trash, self._exclusive(), suppress(FileNotFoundError):
            # Another process may have replaced the entry while this one was reading it.
            if entry.stat().st_ino == identity:
                entry.rename(trash / "damaged")
        return None

    @contextmanager
    def put(self, kind: str, key: str, label: str = "") -> Iterator[Path]:
        """Yields a folder to fill. It becomes the entry, unless the block raises or an intact entry exists by then."""
        entry = self._entry(kind, key)
        with self.scratch() as folder:
            draft = folder / "entry"
            (draft / _DATA).mkdir(parents=True)
            with self.inputs.checked():
                yield draft / _DATA
            files = {name: [path.stat().st_size, _sha256(path)] for name, path in _files(draft / _DATA).items()}
            (draft / _RECORD).write_text(json.dumps({"label": label, "files": files}))
            while self.get(kind, key) is None:
                with self._exclusive():
                    if not entry.exists():
                        entry.parent.mkdir(parents=True, exist_ok=True)
                        draft.rename(entry)
                        self._pin(entry).touch()
                        return

    def discard(self, kind: str, key: str) -> None:
        """Deletes an entry, unless another open cache is using it."""
        entry = self._entry(kind, key)
        with self.scratch() as trash, self._exclusive():
            self._sweep()
            self._pin(entry).unlink(missing_ok=True)
            if entry.exists() and self._pin(entry).name not in self._pins():
                entry.rename(trash / "discarded")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields an empty folder on the cache's disk, and removes it afterwards."""
        self._register()
        with naming_full_disk(self.disk):
            folder = Path(tempfile.mkdtemp(dir=self._own))
        try:
            with self.disk.writing(folder):
                yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def entries(self) -> list[Entry]:
        """Returns all entries, least recently used first."""
        with naming_full_disk(self.disk), self._exclusive():
            return list(self._list().values())

    def prune(self, max_size: int | None = None, older_than: float | None = None) -> list[Entry]:
        """Removes entries that are not in use, and returns them.

        It removes those unused for `older_than` seconds, then the least recently used until `max_size` bytes are left.
        With neither argument, it removes all.
        """
        everything = max_size is None and older_than is None
        removed: list[Entry] = []
        with naming_full_disk(self.disk), self._exclusive():
            entries = self._list()
            total = sum(entry.size for entry in entries.values())
            for folder, entry in entries.items():
                too_old = older_than is not None and time.time() - entry.last_used > older_than
                too_much = max_size is not None and total > max_size
                if (everything or too_old or too_much) and not entry.in_use:
                    # Deleting in place works on a full disk. The record goes last, so an interrupted prune can resume.
                    shutil.rmtree(folder / _DATA, ignore_errors=True)
                    shutil.rmtree(folder, ignore_errors=True)
                    total -= entry.size
                    removed.append(entry)
            if everything:
                for memo in (self.root / "digests").glob("[0-9a-f]" * 64):
                    if memo.is_file() and memo.stat().st_size == _MEMO_BYTES:
                        memo.unlink()
        return removed

    def clear(self) -> list[Entry]:
        return self.prune()

    def _register(self) -> None:
        """Take this object's lock and make its folder, unless that is done."""
        if not (self._own / "pins").is_dir():
            with naming_full_disk(self.disk):
                for name in ("entries", "digests", "users"):
                    (self.root / name).mkdir(parents=True, exist_ok=True)
                with self._exclusive():
                    self._sweep()
                    if not self._lock.is_locked:
                        self._lock.acquire()
                    (self._own / "pins").mkdir(parents=True, exist_ok=True)

    def _exclusive(self) -> BaseFileLock:
        """Returns the cache-wide lock, which is held briefly around each change to the entries or their pins."""
        return FileLock(self.root / "llmc.lock")

    def _entry(self, kind: str, key: str) -> Path:
        code = "" if kind == SOURCE_FOLDERS else f"@{self._code}"
        return self.root / "entries" / _file_name(kind) / f"{_file_name(key)}{code}"

    def _pin(self, entry: Path) -> Path:
        return self._own / "pins" / digest(entry.parent.name, entry.name)

    def _pins(self) -> set[str]:
        pins: set[str] = set()
        for user in (self.root / "users").glob("*"):
            with suppress(OSError):
                pins.update(pin.name for pin in (user / "pins").iterdir())
        return pins

    def _list(self) -> dict[Path, Entry]:
        self._sweep()
        pins, entries = self._pins(), {}
        for record in (self.root / "entries").glob(f"*/*/{_RECORD}"):
            folder, label = record.parent, "(damaged)"
            with suppress(OSError, ValueError, LookupError, TypeError):
                content = json.loads(record.read_text())
                label = str(content["label"]) if "files" in content else label
            # LLMC_CACHE may name a folder that holds the user's files too.
            names = {path.name for path in folder.iterdir()}
            if label == "(damaged)" and names != {_RECORD, _DATA}:
                continue
            size = sum(path.stat().st_size for path in _files(folder / _DATA).values())
            in_use = self._pin(folder).name in pins
            key = folder.name.partition("@")[0]
            entries[folder] = Entry(folder.parent.name, key, label, size, record.stat().st_mtime, in_use)
        return dict(sorted(entries.items(), key=lambda item: item[1].last_used))

    def _sweep(self) -> None:
        """Removes the folders and locks that dead processes left behind."""
        users = self.root / "users"
        names = {path.stem for path in users.glob("*.lock")} | {path.parent.name for path in users.glob("*/pins")}
        for name in names - {self._own.name}:
            if _USER_ID.fullmatch(name):
                lock = FileLock(users / f"{name}.lock")
                with suppress(Timeout, OSError):
                    lock.acquire(blocking=False)
                    _leave(users / name, lock, os.getpid())


def _leave(folder: Path, lock: BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must not clear up for its parent.
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()


def _file_name(text: str) -> str:
    return text if re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,127}", text) else digest(text)


def _files(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_intact(entry: Path) -> bool:
    try:
        recorded, files = json.loads((entry / _RECORD).read_text())["files"], _files(entry / _DATA)
        return (entry / _DATA).is_dir() and all(
            files[name].stat().st_size == size and _sha256(files[name]) == value
            for name, (size, value) in recorded.items()
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
