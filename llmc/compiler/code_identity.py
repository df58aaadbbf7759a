"""Describes code and its captured values for cache keys, so that editing a pass invalidates what it produced."""

from __future__ import annotations

import dataclasses
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch


def code_identity(value: Any, seen: tuple[int, ...] = ()) -> Any:
    """A JSON-able value that changes when `value` would behave differently."""
    if id(value) in seen:
        return "itself"
    describe = partial(code_identity, seen=(*seen, id(value)))
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Path() | Enum() | bytes() | torch.dtype() | types.EllipsisType() | slice():
            return str(value)
        case torch.Tensor():
            return describe(value.detach().cpu().double().numpy())
        case np.ndarray() | np.generic():
            return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        case list() | tuple():
            return [describe(item) for item in value]
        case set() | frozenset():
            return sorted(repr(describe(item)) for item in value)
        case Mapping():
            return [(describe(key), describe(item)) for key, item in value.items()]
        case partial():
            return describe((value.func, value.args, value.keywords))
        case types.MethodType():
            return describe((value.__func__, value.__self__))
        case types.CodeType():
            return value.co_code.hex(), value.co_names, describe(value.co_consts)
        case types.FunctionType():
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            used = [value.__globals__.get(name) for name in value.__code__.co_names]
            settings = [item for item in used if isinstance(item, int | float | str | tuple | torch.Tensor)]
            own = describe((value.__code__, value.__defaults__, value.__kwdefaults__, captured, settings))
            return _source_digest(value.__module__), own, users_code(value)
        case type():
            methods = [item for item in vars(value).values() if isinstance(item, types.FunctionType)]
            own = [describe(item.__code__) for item in methods]
            return value.__qualname__, _source_digest(value.__module__), own, users_code(value)
        case types.ModuleType() | types.BuiltinFunctionType() | types.MethodDescriptorType():
            return value.__name__
        case torch._ops.OpOverload():
            return str(value)
    # An attribute that is merely called `key`, such as a pass's option, is no hash.
    if isinstance(getattr(type(value), "key", None), property | cached_property):
        return value.key
    if dataclasses.is_dataclass(value):
        return describe((type(value), {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}))
    return describe((type(value), getattr(value, "__dict__", None) or repr(value)))


def users_code(start: type | types.FunctionType) -> list[Any]:
    """The user's functions, classes and modules that `start` can reach by name, itself included.

    Those are what its own package holds, and whatever lies outside Python's libraries. llmc's own code reaches none.
    """
    package = _package(start)
    if package == "llmc":
        return []
    found: dict[Any, Any] = {}
    pending: list[Any] = [start]
    while pending:
        item = pending.pop()
        if item in found or not (_package(item) == package or _is_loose(item)):
            continue
        named = list(_named_by(item))
        settings = [value for value in named if isinstance(value, int | float | str | types.CodeType)]
        found[item] = _source_digest(_module_name(item)), code_identity(settings)
        pending += [value for value in named if isinstance(value, type | types.FunctionType | types.ModuleType)]
    return list(found.values())


def _named_by(item: type | types.FunctionType | types.ModuleType) -> Iterator[Any]:
    if isinstance(item, types.FunctionType):
        codes = [item.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            yield from (item.__globals__.get(name) for name in code.co_names)
        yield from (item.__code__, *(item.__defaults__ or ()))
        return
    yield from getattr(item, "__bases__", ())
    for name, value in list(vars(item).items()):
        if isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, types.FunctionType) or not name.startswith("__"):
            yield value


def _module_name(item: Any) -> str:
    return item.__name__ if isinstance(item, types.ModuleType) else str(item.__module__)


def _package(item: Any) -> str:
    return _module_name(item).partition(".")[0]


def _is_loose(item: Any) -> bool:
    file = getattr(sys.modules.get(_module_name(item)), "__file__", None)
    if not file or _package(item) == "llmc" or _package(item) in sys.stdlib_module_names:
        return False
    return not {"site-packages", "dist-packages"} & set(Path(file).parts) and Path(file).is_file()


def _source_digest(module: str) -> str:
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or not Path(file).is_file():
        return module
    return _file_digest(Path(file), Path(file).stat().st_mtime_ns)


@cache
def _file_digest(path: Path, _modified: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@cache
def package_identity(*folders: str) -> str:
    """A hash of llmc's own source under `folders`, so that a cache never outlives the code that filled it."""
    package = Path(__file__).parent.parent
    files = sorted(file for folder in folders for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
