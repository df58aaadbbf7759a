"""The back ends, and how one is found by name."""

from __future__ import annotations

from difflib import get_close_matches
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from llmc.errors import InputError

if TYPE_CHECKING:
    from llmc.targets.base import Target

_BUILT_IN = {
    "onnx": "llmc.targets.onnx",
    "openvino": "llmc.targets.openvino",
    "qnn": "llmc.targets.qnn",
    "executorch": "llmc.targets.executorch",
    "onnx-genai": "llmc.targets.onnx_genai",
    "openvino-genai": "llmc.targets.openvino_genai",
}


def find_target(name: str) -> type[Target]:
    """A built-in target, or one that an installed package lists under the entry point group `llmc.targets`."""
    if name in _BUILT_IN:
        return import_module(_BUILT_IN[name]).TARGET
    plugins = entry_points(group="llmc.targets")
    if name in plugins.names:
        return plugins[name].load()
    names = [*_BUILT_IN, *sorted(plugins.names)]
    nearest = "".join(f" Did you mean {match}?" for match in get_close_matches(name, names, 1))
    raise InputError(f"There is no target {name!r}.{nearest} The targets are {', '.join(names)}.")


def target_packages(name: str) -> tuple[str, ...]:
    """The distributions whose versions decide what a target writes."""
    return find_target(name).packages
