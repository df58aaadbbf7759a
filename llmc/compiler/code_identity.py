"""Hashes a function or object with all that it can read, so that changing a pass invalidates what it produced.

The user's code is followed through globals, closures, defaults, imports and attributes. A library's code is identified
by its name and source file. A value that cannot be inspected gets a random hash, so work that depends on it is never
reused.
"""

from __future__ import annotations

import copyreg
import dis
import hashlib
import io
import logging
import os
import re
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path, PurePath
from types import CodeType, FunctionType, GetSetDescriptorType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from llmc.compiler.input_files import Stamp, file_stamp
from llmc.compiler.work_cache import digest

_LIBRARIES = frozenset({"llmc", "torch", "numpy", "transformers", *sys.stdlib_module_names})
_STATELESS = (logging.Logger, type(os.environ), type(threading.Lock()), type(threading.RLock()))
_READS_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})
_READS_ENVIRONMENT = frozenset({"environ", "getenv"})
_FILE_NAME = re.compile(r".{1,1000}\.\w{1,12}")


def code_identity(value: Any, outside: bool = True) -> str:
    """Return a hash that changes when `value` could behave differently.

    With `outside`, that includes the files and environment variables that the user's code names.
    """
    walk = _Walk()
    return digest(walk.describe(value), outside and walk.outside_state())


def is_own(kind: type) -> bool:
    """Return whether llmc defines this class."""
    return _package(kind.__module__) == "llmc"


class _Walk:
    def __init__(self) -> None:
        # By id. Each value is kept too, so that its id is not used again.
        self._seen: dict[int, tuple[Any, str]] = {}
        self._users_packages: set[str] = set()
        self._names: set[str] = set()  # the globals and attributes that the user's code mentions
        self._texts: set[str] = set()

    def describe(self, value: Any) -> Any:
        if type(value) is str:
            self._texts.add(value)
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"cycle {len(self._seen)}"
            try:
                found = digest(type(value).__name__, self._parts(value))
            except Exception:  # it cannot be pickled, or is nested too deep
                found = uuid.uuid4().hex
            self._seen[id(value)] = value, found
        return [self._seen[id(value)][1]]

    def outside_state(self) -> Any:
        """Return the state of the files and environment variables that the user's code names in its strings."""
        if not self._users_packages:
            return None
        variables = self._texts & os.environ.keys() if self._names & _READS_ENVIRONMENT else ()
        paths = {Path(text) for text in self._texts if os.sep in text.strip(os.sep)}
        folders = {Path(), *paths, *(path.parent for path in paths)}
        names = [text for text in self._texts if _FILE_NAME.fullmatch(text)]
        files = paths | {folder / name for folder in filter(os.path.isdir, folders) for name in names}
        # Stamps, not hashes: a file that is edited during an export and then restored must not get its old key back.
        return {name: os.environ[name] for name in variables}, sorted(filter(None, map(file_stamp, files)))

    def _all(self, *values: Any) -> list[Any]:
        return [self.describe(value) for value in values]

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return self._all(*value)
        if type(value) in (set, frozenset):
            return sorted(self._all(*sorted(value, key=repr)), key=repr)
        if type(value) in (dict, MappingProxyType):
            return [self._all(key, item) for key, item in list(value.items())]
        match value:
            case FunctionType():
                return self._function(value)
            case type():
                return self._class(value)
            case ModuleType():
                return self._module(value)
            case CodeType():
                signature = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
                return self._all(value.co_code, value.co_exceptiontable, value.co_names, value.co_consts, signature)
            case MethodType():
                return self._all(value.__func__, value.__self__)
            case staticmethod() | classmethod():
                return self.describe(value.__func__)
            case property():
                return self.describe(value.fget)
            case GetSetDescriptorType():
                return value.__name__
            case bytes() | bytearray() | memoryview():
                return hashlib.sha256(value).hexdigest()
            case torch.Tensor():
                flat = value.detach().cpu().to_dense().contiguous().view(-1)
                return str(value.dtype), value.shape, hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()
            case np.ndarray() if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
                return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
            case PurePath() | torch._ops.OpOverload() | torch._ops.OpOverloadPacket():
                return self.describe(str(value))
            case Enum():
                return self._all(type(value), value.name, value.value)
            case io.IOBase() if value in (sys.stdout, sys.stderr):
                return None
        return None if isinstance(value, _STATELESS) else self._object(value)

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if _has_own_key(kind):
            return value.key, getattr(value, "name", None)
        if callable(value) and isinstance(kind.__call__, FunctionType):
            self._enter(kind.__module__)
        # Pickling reaches slots and the state of compiled classes. `__getstate__` may leave attributes out.
        reducer = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        parts = [reduced] if isinstance(reduced, str) else list(reduced)
        parts = [list(part) if isinstance(part, Iterator) else part for part in parts]
        return self._all(kind, *parts, getattr(value, "__dict__", None))

    def _function(self, function: FunctionType) -> Any:
        # `functools.wraps` overwrites `__module__`, so the globals tell where the code comes from.
        home, code = function.__globals__, function.__code__
        module = str(home.get("__name__"))
        self._enter(module)
        captured = list(_cell_contents(function))
        own = self._all(code, function.__defaults__, function.__kwdefaults__, captured, vars(function))
        names = {name for inner in _nested(code) for name in inner.co_names}
        used = {name: home[name] for name in sorted(names) if name in home}
        if not self._is_users(module):
            settings = {name: item for name, item in used.items() if isinstance(item, int | float | str)}
            return module, _source_digest(module), own, self.describe(settings)
        self._names |= names
        if names & _READS_ANY_GLOBAL:
            used |= _members(home)
        imported = list(_imported_modules(function))
        attributes = list(self._library_attributes([*used.values(), *captured, *imported], names))
        return _source_digest(module), own, self._all(used, imported, attributes)

    def _class(self, kind: type) -> Any:
        if not self._is_users(kind.__module__) and not _extends_llmc(kind):
            return kind.__module__, kind.__qualname__, _source_digest(kind.__module__)
        self._enter(kind.__module__)
        members = {name: item for name, item in _members(vars(kind)).items() if name != "_abc_impl"}
        return kind.__qualname__, _source_digest(kind.__module__), self._all(members, kind.__bases__, type(kind))

    def _module(self, module: ModuleType) -> Any:
        if not self._is_users(module.__name__):
            return module.__name__, _source_digest(module.__name__)
        return _source_digest(module.__name__), self.describe(_members(vars(module)))

    def _library_attributes(self, values: Iterable[Any], names: set[str]) -> Iterator[tuple[str, Any]]:
        """Yield each attribute called one of `names`, of the library modules in `values` and of their submodules."""
        modules = [value for value in values if isinstance(value, ModuleType)]
        for module in modules:
            if not self._is_users(module.__name__):
                for name in sorted(names & vars(module).keys()):
                    value = vars(module)[name]
                    if isinstance(value, ModuleType):
                        modules += [] if value in modules else [value]
                    elif not callable(value):
                        yield name, value

    def _enter(self, module: str) -> None:
        """Count the first package met as the user's code even if it is installed, so that plugins are hashed too."""
        if _package(module) not in _LIBRARIES and (not self._users_packages or not _is_installed(module)):
            self._users_packages.add(_package(module))

    def _is_users(self, module: str) -> bool:
        package = _package(module)
        return package not in _LIBRARIES and (package in self._users_packages or not _is_installed(module))


def _has_own_key(kind: type) -> bool:
    """Return whether the class is one of llmc's that hash themselves, as weights, nodes and graphs do."""
    owner = next((base for base in kind.__mro__ if "key" in vars(base)), None)
    return owner is not None and is_own(owner) and isinstance(vars(owner)["key"], property | cached_property)


def _extends_llmc(kind: type) -> bool:
    return not is_own(kind) and any(map(is_own, kind.__mro__))


def _members(namespace: Any) -> dict[str, Any]:
    """Return a class's or module's attributes, without Python's bookkeeping."""
    items = list(namespace.items())
    return {name: item for name, item in items if not name.startswith("__") or isinstance(item, FunctionType)}


def _cell_contents(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _imported_modules(function: FunctionType) -> Iterator[ModuleType]:
    """Yield the modules that a function imports in its body. They are imported now, as a call would."""
    for code in _nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                name = resolve_name("." * level.argval + step.argval, function.__globals__.get("__package__"))
                for each in (_package(name), name, *(f"{name}.{member}" for member in members.argval or ())):
                    with suppress(ImportError):  # an optional package, or a member that is no module
                        yield import_module(each)


def _package(module: str) -> str:
    return str(module).partition(".")[0]


def _source_file(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file) if isinstance(file, str) else None


def _is_installed(module: str) -> bool:
    file = _source_file(module) or _source_file(_package(module))
    return file is not None and not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _source_digest(module: str) -> str | None:
    file = _source_file(module)
    if _package(module) == "llmc" or file is None or file.suffix != ".py":  # every cache entry covers llmc's source
        return None
    stamp = file_stamp(file)
    return stamp and _file_digest(file, stamp)


@cache
def _file_digest(path: Path, _stamp: Stamp) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
