"""Recipes: export options in a YAML file, the user's own or one that ships with llmc."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmc.errors import InputError
from llmc.inputs import values
from llmc.inputs.calibration_sources import shipped_sets
from llmc.inputs.target_options import Catalog, Option
from llmc.inputs.yamlfile import YamlFile
from llmc.shipped_files import shipped_folder

# Keys that users bring from other tools, and that are too unlike llmc's for a spelling suggestion.
_MEANT = {"dataset": "calibration", "lora": "adapters"}


@dataclass(frozen=True)
class Setting:
    value: Any
    place: str
    """The file and line, for messages."""


def shipped_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in shipped_folder("recipes").glob("*.yaml")))


def shipped_name(recipe: str | Path) -> str:
    return Path(recipe).name.lower().removesuffix(".yaml").removesuffix(".yml")


def describe_recipe(path: Path) -> str:
    """Return a shipped recipe's description, which is the comment on its first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("#").strip()


def find_recipe(recipe: str | Path) -> Path:
    """Return the path of a recipe file, or else of the shipped recipe `NAME`, `NAME.yaml` or `recipes/NAME.yaml`."""
    path = values.path(recipe)
    if _exists(path) and not path.is_dir():
        return path
    shipped = shipped_recipes()
    name = shipped_name(path)
    if path.parent not in (Path(), Path("recipes")):
        raise InputError(f"There is no recipe file {path}. Check the path.")
    if name not in shipped:
        hint = values.suggestion(name, shipped)
        raise InputError(f"{str(recipe)!r} is neither a recipe file nor a shipped recipe. {hint}")
    return shipped[name]


def load_recipe(recipe: str | Path, keys: Collection[str]) -> dict[str, Setting]:
    """Return a recipe's settings, not yet parsed, with its relative paths joined to its folder.

    It may hold `keys`, and the options that any target declares.
    """
    file = YamlFile(find_recipe(recipe))
    if file.root is None:
        raise InputError(f"{file.path} is empty. A recipe holds 'key: value' lines: `llmc recipes` has examples.")
    # A recipe that arrives through a pipe has no folder of its own.
    folder = file.path.absolute().parent if file.path.is_file() and file.path.parts[1:2] != ("dev",) else Path()
    settings: dict[str, Setting] = {}
    seen: dict[str, Any] = {}
    declared = Catalog().options
    for key, node in file.pairs(file.root):
        name = values.key_name(key.value)
        if name == "trust_remote_code":
            raise file.error(key, "a recipe cannot allow a checkpoint's code to run. Pass --trust-remote-code instead.")
        if name not in (*keys, *declared):
            declared = Catalog(installed=True).options
        if name not in (*keys, *declared):
            raise file.error(key, f"unknown key {values.shown(key.value)}. {_hint(name, [*keys, *declared])}")
        if name in seen:
            raise file.repeated(key, seen[name])
        seen[name] = key
        value = file.value(node, typed=name == "passes")
        if value is not None:
            settings[name] = Setting(_anchored(name, value, folder, declared.get(name)), file.place(key))
    return settings


def _hint(name: str, keys: list[str]) -> str:
    if name.startswith("no_") and name[3:] in keys:
        return f"Did you mean '{name[3:]}: false'?"
    if name in _MEANT:
        return f"Did you mean {_MEANT[name]!r}?"
    return values.suggestion(name, [key for key in keys if key != "trust_remote_code"])


def _anchored(key: str, value: Any, folder: Path, declared: Option | None) -> Any:
    if key == "passes":
        return [_anchored_pass(item, folder) for item in values.as_list(value)]
    if key == "adapters":
        return [_anchored_adapters(item, folder) for item in values.as_list(value)]
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        return value
    if declared and declared.type is values.code_reference:
        return _anchored_code(value, folder)
    if key in ("output", "preformatter", "dump_ir", "merge_adapter") or (declared and declared.type is Path):
        return _beside(value, folder)
    if key == "model":
        is_path = value.startswith(".") or _exists(_beside(value, folder))
    elif key == "calibration":
        is_name = values.word(value) in ("none", *shipped_sets())
        is_path = "." in value or "/" in value or (not is_name and _exists(_beside(value, folder)))
    else:
        is_path = False
    return str(_beside(value, folder)) if is_path else value


def _anchored_adapters(item: Any, folder: Path) -> Any:
    if isinstance(item, str) and "=" in item:
        item = dict([item.split("=", 1)])
    if not isinstance(item, dict):
        return item
    return {name: _anchored("merge_adapter", path, folder, None) for name, path in item.items()}


def _anchored_pass(item: Any, folder: Path) -> Any:
    if not isinstance(item, dict):
        return _anchored_code(item, folder)
    anchored = dict(item)
    for key, value in item.items():
        if values.key_name(key) == "pass":
            anchored[key] = _anchored_code(value, folder)
        elif values.key_name(key) == "options" and isinstance(value, dict):
            anchored[key] = {name: _anchored_option(option, folder) for name, option in value.items()}
    return anchored


def _anchored_option(value: Any, folder: Path) -> Any:
    """Return a pass's option with paths joined to `folder`. Only text that starts with ./ or ../ counts as a path."""
    if isinstance(value, list):
        return [_anchored_option(item, folder) for item in value]
    return str(folder / value) if isinstance(value, str) and value.startswith(("./", "../")) else value


def _anchored_code(value: Any, folder: Path) -> Any:
    home, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    return f"{_beside(home, folder)}:{name}" if home.endswith(".py") else value


def _beside(text: str, folder: Path) -> Path:
    path = folder / values.location(text)
    # A recipe written on Windows should work on a Linux runner.
    return path if _exists(path) else folder / values.location(text.replace("\\", "/"))


# Unlike Path.exists, this is false for a name that is too long or cannot be read.
_exists = os.path.exists
