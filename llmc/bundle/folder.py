"""A bundle on disk: its manifest, its report, and the integrity check of its files."""

from __future__ import annotations

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from llmc.bundle.manifest import FileEntry, Manifest
from llmc.bundle.reader import graph_paths, read_manifest
from llmc.errors import InputError

MANIFEST_NAME = "manifest.json"
REPORT_NAME = "report.json"

_REMEDY = "Copy or export the bundle again."


@dataclass(frozen=True)
class BundleFolder:
    path: Path
    manifest: Manifest = field(repr=False)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """Reads and validates the manifest. `check_files` checks the other files."""
        folder = Path(path).expanduser()
        if folder.name == MANIFEST_NAME and folder.is_file():
            folder = folder.parent
        if not (folder / MANIFEST_NAME).is_file():
            cause = f"is not a bundle: it has no {MANIFEST_NAME}" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {cause}. Give a folder that `llmc export MODEL -o FOLDER` wrote.")
        return cls(folder.absolute(), read_manifest(folder / MANIFEST_NAME))

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def report(self) -> dict[str, Any]:
        """Returns the export's measurements from report.json, or an empty dict if that file is absent."""
        return read_json_object(self.path / REPORT_NAME)

    @property
    def size(self) -> int:
        """Returns the bundle's size in bytes. Unrelated files in the folder are not counted."""
        files = (self.path / name for name in {*self.manifest.files, MANIFEST_NAME, REPORT_NAME, "report.html"})
        return sum(file.stat().st_size for file in files if file.is_file())

    def target_name(self, name: str | None = None) -> str:
        """Returns `name` if the bundle has that target, and raises if not. None returns the first target."""
        targets = self.manifest.targets
        if name is None:
            return next(iter(targets))
        if name not in targets:
            raise InputError(
                f"{self.path} holds no target {name!r}. Choose from {', '.join(targets)}, or export that one too."
            )
        return name

    def files(self, target: str | None = None) -> dict[str, FileEntry]:
        """Returns the files that one target needs, including the tokenizer's. None means all targets."""
        others = set(self.manifest.targets) - {self.target_name(target)} if target else set()
        return {name: entry for name, entry in self.manifest.files.items() if name.partition("/")[0] not in others}

    def check_files(self, hashes: bool = True, target: str | None = None) -> None:
        """Raises an error that names the first missing or damaged file."""
        files = self.files(target)
        for name, entry in files.items():
            path = self.path / name
            if not path.is_file():
                raise InputError(f"{path} is missing. {_REMEDY}")
            if (size := path.stat().st_size) != entry.size:
                raise InputError(f"{path} is damaged: it has {size:,} bytes and should have {entry.size:,}. {_REMEDY}")
        for target_name in [target] if target else self.manifest.targets:
            for name in graph_paths(self.manifest.targets[target_name]):
                if name not in self.manifest.files and not (self.path / name).is_dir():
                    raise InputError(f"{self.path / MANIFEST_NAME} is damaged: it has no hash for {name}. {_REMEDY}")
        if hashes:
            with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
                list(pool.map(self.check_hash, files))

    def check_hash(self, name: str) -> None:
        path = self.path / name
        try:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions and the disk.") from error
        if digest != self.manifest.files[name].sha256:
            raise InputError(f"{path} is damaged: its SHA-256 is not the one in the manifest. {_REMEDY}")


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Writes manifest.json deterministically. Targets keep their order, because the first is the default."""
    data = json.loads(json.dumps(asdict(manifest), sort_keys=True))
    data["targets"] = {name: data["targets"][name] for name in manifest.targets}
    data = {"format_version": data.pop("format_version"), **data}
    (folder / MANIFEST_NAME).write_bytes(json.dumps(data, indent=1).encode() + b"\n")


def is_bundle(path: str | os.PathLike[str]) -> bool:
    """Returns whether llmc wrote this folder, in any format version. Other tools also write a manifest.json."""
    try:
        return {"format_version", "targets", "shapes", "files"} <= read_json_object(Path(path) / MANIFEST_NAME).keys()
    except InputError:
        return False


def read_json_object(path: Path) -> dict[str, Any]:
    """Reads one of a bundle's optional JSON files. Returns an empty dict if the file is absent."""
    if not path.is_file():
        return {}
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. {_REMEDY}") from error
    if not isinstance(data, dict):
        raise InputError(f"{path} is damaged: it is not a JSON object. {_REMEDY}")
    return data
