"""A pass's options as the manifest records them: the same on every machine, and with no absolute path."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from llmc.compiler.code_identity import code_identity
from llmc.compiler.work_cache import WorkCache, digest


def described(value: Any) -> Any:
    """Returns `value` as JSON data. A file becomes its name and hash, and an unknown object its class name."""
    match value:
        case Enum():
            return described(value.value)
        case PurePath():
            return _described_path(Path(value))
        case str():
            return _described_path(Path(value)) if _is_path(value) else value
        case float() if not math.isfinite(value):
            return str(value)
        case None | bool() | int() | float():
            return value
        case np.generic():
            return described(value.item())
        case torch.Tensor() | np.ndarray():
            return {"shape": list(value.shape), "sha256": code_identity(value)}
        case Mapping():
            return {Path(key).name if _is_path(str(key)) else str(key): described(item) for key, item in value.items()}
        case list() | tuple() | range():
            return [described(item) for item in value]
        case set() | frozenset():
            return sorted(map(described, value), key=repr)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: described(getattr(value, field.name)) for field in fields(value)}
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def named_files(value: Any) -> Iterator[Path]:
    """Yields the files that `described` hashes."""
    if isinstance(value, PurePath) or (isinstance(value, str) and _is_path(value)):
        yield Path(value)
        with suppress(OSError, ValueError):
            yield from Path(value).iterdir()
    elif isinstance(value, Mapping | list | tuple | set | frozenset):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from named_files(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from named_files([getattr(value, field.name) for field in fields(value)])


def _is_path(text: str) -> bool:
    return Path(text).is_absolute() and bool(Path(text).name)


def _described_path(path: Path) -> dict[str, str]:
    """Returns a path's name and hash. A folder's hash covers only the files directly in it."""
    name = {"name": path.absolute().name}
    try:
        with WorkCache() as cache:
            if path.is_file():
                return name | {"sha256": cache.file_digest(path)}
            files = {file.name: cache.file_digest(file) for file in path.iterdir() if file.is_file()}
            return name | {"sha256": digest(files)}
    except (OSError, ValueError):  # the pass decides whether the path must exist
        return name
