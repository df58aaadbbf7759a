"""What the manifest says about how a bundle was made."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from llmc.compiler.cache import WorkCache
from llmc.inputs.options import ExportOptions
from llmc.runtime.manifest import FileEntry
from llmc.targets.base import Target
from llmc.version import __version__


def resolved_recipe(
    options: ExportOptions, model: str, passes: list[dict[str, Any]], calibrates: bool, cache: WorkCache
) -> dict[str, Any]:
    """The options that shape the artifacts. A file stands as its name and hash, never as its path."""

    def file(path: str | Path) -> Any:
        return {"name": Path(path).name, "sha256": cache.file_digest(path)} if Path(path).is_file() else str(path)

    recipe: dict[str, Any] = {
        "model": model,
        "targets": list(options.targets),
        "precision": str(options.precision),
        "method": options.resolved_method,
        "group_size": options.group_size,
        "max_size": options.max_size,
        "chunks": options.chunks,
        "shapes": [str(shape) for shape in options.shapes],
        "socs": list(options.socs),
        "share_weights": options.share_weights,
        "delegate": options.delegate and Path(options.delegate).name,
        "overrides": [{"module": pattern, **asdict(item)} for pattern, item in options.overrides.items()],
        "passes": passes,
    }
    if calibrates:
        recipe |= {
            "calibration": file(options.calibration),
            "calibration_tokens": options.calibration_tokens,
            "calibration_window": options.calibration_window,
            "preformatter": options.preformatter and file(options.preformatter),
        }
    return recipe


def versions(targets: Sequence[Target]) -> dict[str, str]:
    packages = ["torch", "transformers", *(name for target in targets for name in target.packages)]
    return {"llmc": __version__, **{name: version(name) for name in packages}}


def file_entries(folder: Path) -> dict[str, FileEntry]:
    files: Iterable[Path] = sorted(path for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor(2) as pool:
        return dict(zip((path.relative_to(folder).as_posix() for path in files), pool.map(_entry, files), strict=True))


def _entry(path: Path) -> FileEntry:
    with path.open("rb") as file:
        return FileEntry(path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest())
