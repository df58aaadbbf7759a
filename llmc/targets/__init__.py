"""The back ends, and how one is found by name."""

from __future__ import annotations

from collections.abc import Callable
from difflib import get_close_matches
from importlib import import_module
from typing import TYPE_CHECKING, Any

from llmc.errors import InputError
from llmc.target_names import BUILT_IN_TARGETS, ENTRY_POINT_GROUP

if TYPE_CHECKING:
    from llmc.targets.base import Target


def lazy_target(package: str, class_name: str) -> Callable[[str], Any]:
    """Returns a module `__getattr__` that imports the package's `TARGET` on first use, which delays loading torch."""

    def attribute(name: str) -> Any:
        if name != "TARGET":
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.target"), class_name)

    return attribute


def find_target(name: str) -> type[Target]:
    """Returns a built-in target, or one that an installed package lists under the entry point group `llmc.targets`."""
    if name in BUILT_IN_TARGETS:
        return import_module(BUILT_IN_TARGETS[name]).TARGET
    from importlib.metadata import entry_points

    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name in plugins.names:
        return plugins[name].load()
    names = [*BUILT_IN_TARGETS, *sorted(plugins.names)]
    nearest = "".join(f" Did you mean {match}?" for match in get_close_matches(name, names, 1))
    raise InputError(f"There is no target {name!r}.{nearest} The targets are {', '.join(names)}.")


def target_packages(name: str) -> tuple[str, ...]:
    """Returns the distributions whose versions affect what a target writes."""
    return find_target(name).packages
