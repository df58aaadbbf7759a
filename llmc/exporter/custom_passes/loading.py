"""Loads a pass by name, and builds it from its options."""

from __future__ import annotations

import inspect
import sys
import types
import typing
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache, reduce
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from llmc.compiler.work_cache import digest
from llmc.errors import InputError
from llmc.exporter.custom_passes.built_in import BUILT_IN
from llmc.inputs.values import shown, suggestion

ENTRY_POINT_GROUP = "llmc.passes"


def find_pass(name: str) -> type:
    """Returns the pass class that `name` refers to: `module:Class`, `file.py:Class` or an entry point."""
    try:
        found = _attribute(*name.rsplit(":", 1)) if ":" in name else _entry_point(name)
    except InputError:
        raise
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and name.startswith((f"{error.name}:", f"{error.name}."))
        remedy = "Install its package, or name its file: file.py:Class." if absent else "--debug shows the traceback."
        raise InputError(f"Cannot load pass {name}: {type(error).__name__}: {error}. {remedy}") from error
    if not _is_pass(found):
        raise InputError(f"{name} is not a pass. Name a subclass of llmc.Pass.")
    return found


def _is_pass(value: object) -> bool:
    return isinstance(value, type) and callable(getattr(value, "run", None))


def _entry_point(name: str) -> Any:
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if name in BUILT_IN:
        raise InputError(f"Pass {name} is built in, and runs wherever it applies. Remove it from the passes.")
    if name not in installed.names:
        nearest = f" {suggestion(name, sorted(installed.names))}" if installed.names else ""
        raise InputError(
            f"No installed package has a pass {name!r}.{nearest} For your own, write module:Class or file.py:Class."
        )
    return installed[name].load()


def _attribute(home: str, name: str) -> Any:
    if not home.endswith(".py"):
        module = import_module(home)
    elif (path := Path(home).expanduser()).is_file():
        module = _run_file(path.resolve(), path.read_bytes())
    else:
        raise InputError(f"There is no file {home} to load pass {name} from. Check the path.")
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        passes = [key for key, value in vars(module).items() if _is_pass(value) and key != "Pass"]
        remedy = suggestion(name, passes) if passes else "It defines no subclass of llmc.Pass."
        raise InputError(f"{home} has no {name}. {remedy}") from None


@cache
def _run_file(path: Path, source: bytes) -> types.ModuleType:
    """Runs a file as a module. It compiles the source, as a cached .pyc can miss an edit within the same second."""
    module = types.ModuleType(f"_passes_{digest(str(path), source.hex())[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))  # as for a script, it can import the files beside it
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    return module


def parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Returns a pass's options, with their annotations resolved."""
    try:
        hints = typing.get_type_hints(kind if is_dataclass(kind) else kind.__init__, include_extras=True)  # type: ignore[misc]
    except NameError:  # a type that is imported only for type checkers
        hints = {}
    listed = inspect.signature(kind).parameters.values()
    named = [item for item in listed if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
    return {item.name: item.replace(annotation=hints.get(item.name, Any)) for item in named}


def make_pass(name: str, options: Mapping[str, Any]) -> Any:
    kind = find_pass(name)
    known = parameters(kind)
    for key in options:
        if key not in known:
            remedy = suggestion(key, known) if known else "It takes none: options are the fields of a @dataclass."
            raise InputError(f"Pass {name} has no option {key!r}. {remedy}")
    if missing := [key for key, item in known.items() if item.default is item.empty and key not in options]:
        raise InputError(f"Pass {name} needs {', '.join(missing)}. Give that under 'options' in a recipe.")
    checked = {key: _checked(name, known[key], value) for key, value in options.items()}
    try:
        return kind(**checked)
    except Exception as error:
        raise InputError(f"Pass {name} refused its options: {error}") from error


def _checked(name: str, parameter: inspect.Parameter, value: Any) -> Any:
    # Wrap the type in a tuple, because pydantic rejects a config for a bare dataclass.
    wrapped: Any = types.GenericAlias(tuple, parameter.annotation)
    try:
        return TypeAdapter(wrapped, config=ConfigDict(arbitrary_types_allowed=True)).validate_python((value,))[0]
    except ValidationError as error:
        problem = error.errors()[0]["msg"]
        raise InputError(f"Option {parameter.name} of pass {name} cannot be {shown(value)}. {problem}.") from None
