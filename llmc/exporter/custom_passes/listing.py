"""What `llmc passes` shows."""

from __future__ import annotations

import inspect
from importlib.metadata import entry_points
from typing import Any

from llmc.errors import InputError
from llmc.exporter.custom_passes.built_in import BUILT_IN, SHARED
from llmc.exporter.custom_passes.description import described
from llmc.exporter.custom_passes.loading import ENTRY_POINT_GROUP, find_pass, parameters
from llmc.inputs.values import suggestion
from llmc.passes.fuse import Fuse
from llmc.passes.legalize import Legalize
from llmc.passes.merge_linears import MergeLinears
from llmc.passes.quantize import Quantize
from llmc.passes.rotate import Rotate
from llmc.passes.staging import AssignCache, Chunk, Specialize, SplitHead

_CLASSES = dict(
    zip(
        BUILT_IN,
        (Fuse, Rotate, Quantize, Legalize, MergeLinears, Chunk, SplitHead, AssignCache, Specialize),
        strict=True,
    )
)


def list_passes() -> list[dict[str, Any]]:
    """Returns a description of every built-in and installed pass. One that fails to load is listed with the error."""
    passes = []
    for name in _names():
        try:
            passes.append(describe_pass(name))
        except InputError as error:
            passes.append({"name": name, "kind": "installed", "summary": str(error), "error": True})
    return passes


def describe_pass(name: str) -> dict[str, Any]:
    if name in _CLASSES:  # built-in passes have no options of their own
        return _entry(name, "shared" if name in SHARED else "target", _CLASSES[name])
    if ":" not in name and name not in _names():
        raise InputError(f"There is no pass {name!r}. {suggestion(name, _names())}")
    found = find_pass(name)
    places = [f"{side} {anchor}" for side in ("before", "after") if (anchor := getattr(found, side, None))]
    return _entry(name, "given" if ":" in name else "installed", found) | {
        "place": places[0] if places else "after fuse",
        "options": [_option(item) for item in parameters(found).values()],
    }


def _names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]))


def _entry(name: str, kind: str, found: type) -> dict[str, Any]:
    text = inspect.cleandoc(found.__doc__ or "")
    return {
        "name": name,
        "kind": kind,
        "summary": text.partition("\n")[0].partition(". ")[0].rstrip("."),
        "description": text,
        "changes_model": bool(getattr(found, "changes_model", False)),
        "place": None,
        "options": [],
    }


def _option(item: inspect.Parameter) -> dict[str, Any]:
    required = item.default is item.empty
    return {
        "name": item.name,
        "type": inspect.formatannotation(item.annotation),
        "required": required,
        "default": None if required else described(item.default),
    }
