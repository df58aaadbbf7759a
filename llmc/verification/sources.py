"""Finds the checkpoint and the adapters that a bundle was made from."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from llmc.bundle.adapters import AdapterEntry
from llmc.bundle.manifest import Manifest, SourceModel
from llmc.compiler.adapters import AdapterFolder, open_adapter
from llmc.compiler.checkpoint import Checkpoint, open_checkpoint
from llmc.compiler.work_cache import SOURCE_FOLDERS, WorkCache, digest
from llmc.errors import InputError

_KIND, _FILE = SOURCE_FOLDERS, "folder"


def remember_source(model: SourceModel, folder: Path, cache: WorkCache) -> None:
    """Records a local checkpoint's path in the work cache, because a bundle contains no absolute paths."""
    if not model.revision:
        _remember(model, folder, cache)


def remember_adapter(adapter: AdapterEntry, folder: Path, cache: WorkCache) -> None:
    _remember(adapter, folder, cache)


def find_source(model: SourceModel, given: str | Path | None, cache: WorkCache, trust_remote_code: bool) -> Checkpoint:
    """Opens `given`, or else the manifest's model, and raises unless its files match those that were exported."""
    place = given or (model.name if model.revision else _remembered(model, cache))
    if place is None:
        raise InputError(
            f"This bundle was made from a local folder called {model.name}, and llmc does not know where that is. "
            "Name it with --model, or check the bundle's own files alone with --files-only."
        )
    revision = None if os.path.exists(os.path.expanduser(place)) else model.revision or None  # noqa: PTH110, PTH111
    checkpoint = open_checkpoint(place, revision, trust_remote_code=trust_remote_code)
    cache.inputs.include(checkpoint.inputs)
    checkpoint.fetch_weights()
    if difference := _difference(model.files, checkpoint, cache):
        raise InputError(
            f"{place} is not the model that this bundle was made from: {difference}. "
            f"Name {model.name}{f' at revision {model.revision}' if model.revision else ' as it was then'} "
            "with --model, or export again."
        )
    return checkpoint


def find_adapter(adapter: AdapterEntry, given: Path | None, cache: WorkCache) -> AdapterFolder:
    """Opens `given`, or else the folder that was exported, and raises unless its files are the same as then."""
    flag = "--merge-adapter DIR" if adapter.merged else f"--adapter {adapter.name}=DIR"
    place = given or _remembered(adapter, cache)
    if place is None:
        raise InputError(f"llmc does not know where the source of the adapter {adapter.name} is. Name it with {flag}.")
    folder = open_adapter(place, cache.inputs)
    if {path.name: cache.input_digest(path) for path in folder.files} != adapter.files:
        raise InputError(
            f"{place} is not the adapter {adapter.name} that this bundle was made from: its files have other hashes. "
            f"Name that adapter as it was then with {flag}, or export again."
        )
    return folder


def changing_passes(manifest: Manifest) -> list[str]:
    """Returns the names of the passes that changed the model on purpose."""
    passes = manifest.recipe.get("passes") or []
    return [str(item.get("pass")) for item in passes if isinstance(item, dict) and item.get("changes_model")]


def _remember(source: SourceModel | AdapterEntry, folder: Path, cache: WorkCache) -> None:
    if _remembered(source, cache) != folder.absolute():
        cache.discard(_KIND, digest(source.files))
        with cache.put(_KIND, digest(source.files), f"where {source.name} is") as entry:
            (entry / _FILE).write_bytes(os.fsencode(folder.absolute()))


def _remembered(source: SourceModel | AdapterEntry, cache: WorkCache) -> Path | None:
    entry = cache.get(_KIND, digest(source.files))
    folder = entry and Path(os.fsdecode((entry / _FILE).read_bytes()))
    return folder if folder and folder.is_dir() else None


def _difference(files: Mapping[str, str], checkpoint: Checkpoint, cache: WorkCache) -> str | None:
    for name, expected in files.items():
        if not (checkpoint.folder / name).is_file():
            return f"it has no {name}"
        if cache.input_digest(checkpoint.folder / name) != expected:
            return f"its {name} has another SHA-256"
    listed = {Path(name).name for name in files}
    return next(
        (f"its weights are in {path.name}" for path in checkpoint.weight_files if path.name not in listed), None
    )
