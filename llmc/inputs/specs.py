"""The options with a structure of their own: `overrides`, `adapters` and `passes`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

from llmc.errors import InputError
from llmc.inputs import values
from llmc.inputs.precision import Precision

GroupSize = int | Literal["channel"]


@dataclass(frozen=True)
class Override:
    """How the weights of the modules that match one glob are stored."""

    bits: int
    group_size: GroupSize | None = None


@dataclass(frozen=True)
class PassSpec:
    """A pass, its options and its place. `name` is `module:Class`, `file.py:Class`, an entry point or an instance."""

    name: Any
    options: dict[str, Any] = field(default_factory=dict)
    before: str | None = None
    after: str | None = None


def parse_overrides(value: object, default_bits: int) -> dict[str, Override]:
    """Return the overrides by glob, from a mapping of globs to settings, `glob=setting` text, or a list of either."""
    overrides: dict[str, Override] = {}
    for item in values.as_list(value):
        if isinstance(item, str) and "=" in item:
            item = dict([item.rsplit("=", 1)])
        if not isinstance(item, Mapping):
            raise InputError(f"{values.shown(item)} is not an override. Write a glob and a precision: '*.v_proj=int8'.")
        for key, setting in item.items():
            glob = values.text(key)
            if glob in overrides:
                raise InputError(f"{glob!r} is repeated. Keep one.")
            try:
                overrides[glob] = _override(setting, default_bits)
            except InputError as error:
                raise InputError(f"For {glob!r}: {error}") from None
    return overrides


def _override(setting: object, default_bits: int) -> Override:
    if isinstance(setting, Override):
        setting = vars(setting)
    if not isinstance(setting, Mapping):
        return Override(_weight_bits(setting))
    keys = values.known_keys(setting, ("precision", "bits", "group_size"))
    given = [keys[name] for name in ("precision", "bits") if keys.get(name) is not None]
    if len(given) > 1:
        raise InputError("Both precision and bits are set. Keep one.")
    bits = _weight_bits(given[0]) if given else default_bits
    if keys.get("group_size") is None:
        return Override(bits)
    if bits > 8:
        raise InputError(f"{bits}-bit weights are floats and have no groups. Remove group_size, or use int4 or int8.")
    return Override(bits, cast(GroupSize, values.group_size(keys["group_size"])))


def _weight_bits(value: object) -> int:
    if match := re.fullmatch(r"w?(4|8|16|32)(?:[ -]?bits?)?", values.word(value)):
        return int(match[1])
    try:
        return Precision.parse(values.text(value)).weight_bits
    except InputError:
        raise InputError(f"{values.shown(value)} is not a weight precision. Write int4, int8, fp16 or fp32.") from None


def parse_adapters(value: object) -> dict[str, Path]:
    """Return the folders by name, from a mapping of names to folders, `name=folder` text, or a list of either."""
    adapters: dict[str, Path] = {}
    for item in values.as_list(value):
        if isinstance(item, str) and "=" in item:
            item = dict([item.split("=", 1)])
        if not isinstance(item, Mapping):
            raise InputError(f"{values.shown(item)} gives no name and folder. Write NAME=DIR, such as legal=./lora.")
        for key, folder in item.items():
            name = str(key).strip()
            if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):  # it becomes a file's name
                raise InputError(
                    f"{values.shown(name)} cannot name an adapter. Use up to 64 letters, digits, dots, dashes and "
                    "underscores, and start with a letter or a digit."
                )
            if name.lower() in map(str.lower, adapters):
                raise InputError(f"The name {name!r} is repeated. Give each adapter its own, in more than letter case.")
            if folder is None or folder == "":
                raise InputError(f"The adapter {name} has no folder. Write NAME=DIR, such as {name}=./lora.")
            adapters[name] = values.path(folder)
    return adapters


def parse_merged_adapter(value: object) -> Path:
    folders = values.as_list(value)
    if len(folders) != 1:
        raise InputError(f"One adapter can be merged, and {len(folders)} are given. Use --adapter for the others.")
    return values.path(folders[0])


def parse_passes(value: object) -> tuple[Any, ...]:
    """Return a `PassSpec` for each pass that is given by name or with a place. Bare instances stay as they are."""
    return tuple(map(_pass, values.as_list(value)))


def _pass(item: object) -> Any:
    if isinstance(item, type):
        raise InputError(f"{item.__name__} is a class. Give an instance of it: {item.__name__}().")
    if callable(getattr(item, "run", None)):
        return item
    if isinstance(item, PassSpec):
        item = {"pass": item.name, "options": item.options, "before": item.before, "after": item.after}
    if isinstance(item, str):
        item = {"pass": item}
    if not isinstance(item, Mapping):
        raise InputError(f"{values.shown(item)} is not a pass. Give its name, or an object with a run method.")
    try:
        keys = values.known_keys(item, ("pass", "options", "before", "after"))
    except InputError as error:
        raise InputError(f"{error} A pass's own settings go under 'options'.") from None
    keys = {key: value for key, value in keys.items() if value is not None}
    if "pass" not in keys:
        raise InputError("An entry has no name. Add 'pass: module:Class'.")
    name = _pass(keys["pass"]) if hasattr(keys["pass"], "run") else values.text(keys["pass"])
    if not isinstance(name, str):
        if keys.get("options"):
            raise InputError(f"{type(name).__name__} is a ready pass. Give its options to its constructor.")
    elif ":" in name or name.endswith(".py"):
        name = values.code_reference(name)
    options = keys.get("options", {})
    if not isinstance(options, Mapping) or not all(isinstance(key, str) for key in options):
        raise InputError(f"The options of {name} must be a mapping from names to values.")
    if "before" in keys and "after" in keys:
        raise InputError(f"{name} has both 'before' and 'after'. Keep one.")
    return PassSpec(name, dict(options), **{key: values.text(keys[key]) for key in ("before", "after") if key in keys})
