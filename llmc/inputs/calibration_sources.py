"""Finds the files that `--calibration` names: a file, a shipped set, or those in a folder or a zip archive."""

import bz2
import gzip
import lzma
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

from llmc.errors import InputError
from llmc.inputs.textfile import open_binary
from llmc.shipped_files import shipped_folder

FORMATS = (".txt", ".md", ".markdown", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_REMEDIES = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "Save the sheet as CSV."),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar"), "Unpack it and give the folder."),
}


def _zstandard(file: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return pyarrow.CompressedInputStream(file, "zstd")


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstandard,
}


@dataclass(frozen=True)
class SourceFile:
    name: str
    size: int
    """The size in bytes, as stored."""
    open_stored: Callable[[], IO[bytes]]
    path: Path | None = None
    """The path of a file on disk, or None for a member of an archive."""
    encoding: str | None = None
    """The encoding, or None to detect it."""

    @property
    def compression(self) -> str | None:
        suffix = PurePath(self.name).suffix.lower()
        return suffix if suffix in _DECOMPRESSORS else None

    @property
    def format(self) -> str:
        name = PurePath(self.name.lower())
        return (PurePath(name.stem) if self.compression else name).suffix

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file's decompressed bytes. A failure to read them becomes an InputError."""
        with _read_errors(self.name), self.open_stored() as file:
            yield _DECOMPRESSORS[self.compression](file) if self.compression else file


def shipped_sets() -> dict[str, Path]:
    return {file.stem: file for file in shipped_folder("calibration_data").glob("*.jsonl")}


@contextmanager
def find_calibration(source: str, warn: Callable[[str], None]) -> Iterator[list[SourceFile]]:
    """Yield the files that `source` names, in order of name. They can be opened until the context ends."""
    path = Path(source)
    shipped = shipped_sets()
    if path.is_file() and _on_disk(path).format in FORMATS:
        yield [_on_disk(path)]
    elif source.lower() in shipped:
        if path.is_dir():
            warn(f"{source} names the shipped set, which is used. For the folder of that name, write ./{source}.")
        yield [_on_disk(shipped[source.lower()], "utf-8")]
    elif path.is_dir():
        yield _readable([_on_disk(file) for file in _files_in(path)], source, warn)
    elif path.is_file() and path.suffix.lower() == ".zip":
        with _read_errors(source):
            archive = zipfile.ZipFile(path)
        with archive:
            yield _readable(_members(archive, source), source, warn)
    else:
        raise InputError(f"{source}: {_refusal(path, sorted(shipped))}")


def calibration_paths(source: str) -> list[Path]:
    """Return the user's files that `find_calibration` may read for `source`. It opens none."""
    path = Path(source)
    if source.lower() in shipped_sets() or not os.path.isdir(path):  # noqa: PTH112 (is_dir raises for a long name)
        return [path]
    return [file for file in _files_in(path) if file.is_file() and _on_disk(file).format in FORMATS]


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if not _is_hidden(file.relative_to(folder)) and not file.is_dir())


def _on_disk(path: Path, encoding: str | None = None) -> SourceFile:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file, or is a link to one that is gone. Remove it.")
    return SourceFile(str(path), path.stat().st_size, partial(open_binary, path), path, encoding)


def _members(archive: zipfile.ZipFile, source: str) -> list[SourceFile]:
    members = [
        member for member in archive.infolist() if not (member.is_dir() or _is_hidden(PurePath(member.filename)))
    ]
    if any(member.flag_bits & 1 for member in members):
        raise InputError(f"{source} needs a password. Unpack it and give the folder.")
    return [
        SourceFile(f"{source}/{member.filename}", member.file_size, partial(archive.open, member))
        for member in sorted(members, key=lambda member: PurePath(member.filename))
    ]


def _is_hidden(path: PurePath) -> bool:
    """Return whether a path is one that tools leave behind, such as .git, .DS_Store or an Office lock file."""
    return any(part.startswith((".", "~$")) or part in ("__MACOSX", "Thumbs.db", "desktop.ini") for part in path.parts)


def _readable(files: list[SourceFile], source: str, warn: Callable[[str], None]) -> list[SourceFile]:
    others = Counter(file.format or "without a suffix" for file in files if file.format not in FORMATS)
    listed = ", ".join(f"{count} {suffix}" for suffix, count in others.most_common(8))
    if len(files) == others.total():
        held = f"only other files ({listed})" if files else "no files"
        raise InputError(f"{source} holds {held}. llmc calibrates on {', '.join(FORMATS)}.")
    if others:
        warn(f"{source}: files of kinds that llmc does not read are left out ({listed}).")
    return [file for file in files if file.format in FORMATS]


def _refusal(path: Path, shipped: list[str]) -> str:
    choices = (
        "Give a .txt, .md, .jsonl, .json, .csv, .tsv or .parquet file, which may be compressed, a folder or .zip of "
        f"them, or a shipped set ({', '.join(shipped)})."
    )
    if not path.exists():
        return f"no such calibration file. {choices}"
    if not path.is_file():
        return f"not a regular file. {choices}"
    return f"not a kind of file that llmc calibrates on. {_REMEDIES.get(_on_disk(path).format, choices)}"


@contextmanager
def _read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, NotImplementedError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{name} is cut short, damaged, or not what its suffix says ({error}). Get it again, or correct its name."
        ) from None
