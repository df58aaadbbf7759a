"""The options and quantization methods that targets declare, and how they are found."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from llmc.errors import InputError
from llmc.inputs import values
from llmc.target_names import BUILT_IN_TARGETS, ENTRY_POINT_GROUP

log = logging.getLogger("llmc")

# These types are defined in modules that import this one.
ExportOptions: TypeAlias = Any
Formats: TypeAlias = Any
Graph: TypeAlias = Any
Pass: TypeAlias = Any

_TYPES: dict[Any, Callable[[Any], Any]] = {
    str: values.text,
    bool: values.boolean,
    int: lambda value: int(values.text(value)),
    float: lambda value: float(values.text(value)),
    Path: values.path,
}


@dataclass(frozen=True)
class Option:
    """An option that a target declares. It becomes a flag, a recipe key, a keyword and a `Target.options` attribute."""

    name: str
    help: str
    type: Callable[[Any], Any] = str
    """`str`, `bool`, `int`, `float`, `Path`, or a function that parses text and accepts a parsed value too."""
    default: Any = None
    _: KW_ONLY
    choices: tuple[str, ...] = ()
    metavar: str | None = None
    check: Callable[[ExportOptions], None] | None = None
    """Raises InputError where a value other than the default contradicts the other options."""
    only_warns: bool = False
    """If true, setting it without a target that declares it gives a warning instead of an error."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise InputError(f"{self.name!r} cannot name an option. Use lower-case letters, digits and underscores.")

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def off_flag(self) -> str:
        """The flag that turns a `bool` option off."""
        return f"--no-{self.flag[2:]}"

    def of(self, options: ExportOptions) -> Any:
        """Return this option's value in an export."""
        return getattr(options, self.name)

    def file(self, options: ExportOptions) -> Path | None:
        """Return the file that the value names, if it is a path or a reference to code."""
        value = self.of(options)
        if value is None or self.type not in (Path, values.code_reference):
            return None
        return Path(value if self.type is Path else value.rpartition(":")[0])

    def parse(self, value: object) -> Any:
        try:
            given = values.choice(value, tuple(map(str, self.choices))) if self.choices else value
            return _TYPES.get(self.type, self.type)(given)
        except (ValueError, TypeError) as error:
            raise InputError(f"{values.shown(value)} is not valid: {error}.") from None


@dataclass(frozen=True)
class Method:
    """A `--method` value that a target declares. To use it, every target of the export must declare it."""

    name: str
    make: Callable[[ExportOptions, Formats], Pass]
    """Returns the pass that quantizes the weights. Matrices that it leaves as floats are then rounded."""
    _: KW_ONLY
    calibrated: bool = True
    memory: Callable[[Graph], int] | None = None
    """Predicts the pass's working memory in bytes, if it needs more than observing the activations does."""
    vendor: str | None = None
    """The name that help and messages use for the targets that have it. By default, their own names."""


@dataclass(frozen=True)
class Declaration:
    target: str
    options: Sequence[Option]
    methods: Sequence[Method]


_Named = TypeVar("_Named", Option, Method)


class Catalog:
    """The options and methods that built-in and plugin targets declare. The chosen targets take precedence."""

    def __init__(self, chosen: Collection[str] = (), *, installed: bool = False) -> None:
        """`installed` adds every installed target. That imports them all, which is slow."""
        found = [*_built_in(), *_plugins(chosen, installed)]
        self.declarations = sorted(found, key=lambda item: item.target not in chosen)
        self.options = _by_name(option for item in self.declarations for option in item.options)
        self.methods = _by_name(method for item in self.declarations for method in item.methods)

    def owners(self, declared: Option | Method) -> list[str]:
        """Return the names of the targets that declare an option or a method."""
        return [item.target for item in self.declarations if declared in (*item.options, *item.methods)]


def _by_name(declared: Iterable[_Named]) -> dict[str, _Named]:
    first: dict[str, _Named] = {}
    for item in declared:
        first.setdefault(item.name, item)
    return first


def _built_in() -> Iterator[Declaration]:
    for name, home in BUILT_IN_TARGETS.items():
        package = import_module(home)
        yield Declaration(name, getattr(package, "OPTIONS", ()), getattr(package, "METHODS", ()))


def _plugins(chosen: Collection[str], installed: bool) -> Iterator[Declaration]:
    if not installed and all(name in BUILT_IN_TARGETS for name in chosen):
        return
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        if entry.name in BUILT_IN_TARGETS or not (installed or entry.name in chosen):
            continue
        try:
            target = entry.load()
        except Exception as error:
            problem = f"Cannot load target {entry.name}: {type(error).__name__}: {error}."
            if entry.name in chosen:
                raise InputError(f"{problem} Install its package again, or choose another target.") from error
            log.warning("%s Its options are not known.", problem)
        else:
            yield Declaration(entry.name, target.own_options, target.own_methods)
