"""Parsers for single option values. Each takes the text that people type, or the Python value itself."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from llmc.errors import InputError
from llmc.shapes import MAX_CACHE, Shape
from llmc.target_names import DEFAULT_TARGET
from llmc.units import parse_size

MAX_SHAPES = 64

_YES, _NO = ("true", "yes", "on", "y", "1"), ("false", "no", "off", "n", "0")
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def shown(value: object) -> str:
    """Return the value's repr for a message, cut to 80 characters."""
    quoted = repr(value)
    return quoted if len(quoted) <= 80 else quoted[:77] + "..."


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known`, or lists them all if none is close."""
    known = list(known)
    near = difflib.get_close_matches(word[:100], known, n=1, cutoff=0.5)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known)}."


def key_name(key: object) -> str:
    """Return the key normalized, so that `Max-Size` becomes `max_size`."""
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())


def known_keys(mapping: Mapping[Any, Any], known: tuple[str, ...]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in mapping.items():
        name = key_name(key)
        if name not in known:
            raise InputError(f"Unknown key {shown(key)}. {suggestion(name, known)}")
        if name in found:
            raise InputError(f"The key {name!r} is repeated. Keep one.")
        found[name] = value
    return found


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float) or "\0" in str(value):
        raise InputError(f"Expected one value, not {shown(value)}.")
    if not str(value).strip():
        raise InputError("The value is empty. Give one, or leave the option out.")
    return str(value).strip()


def word(value: object) -> str:
    return text(value).lower()


def choice(value: object, choices: tuple[str, ...]) -> str:
    if word(value) not in choices:
        raise InputError(f"{shown(value)} is not known. Choose from: {', '.join(choices)}.")
    return word(value)


def location(value: object) -> str:
    """Return a path or a name, with `~` expanded."""
    return os.path.expanduser(text(value))  # noqa: PTH111 (Path would drop a leading ./)


def path(value: object) -> Path:
    return Path(location(value))


def boolean(value: object) -> bool:
    if isinstance(value, bool):
        return value
    if word(value) not in _YES + _NO:
        raise InputError(f"{shown(value)} is neither true nor false.")
    return word(value) in _YES


def count(value: object, otherwise: str = "") -> int:
    """Return a whole number of at least 1. The error message offers the word `otherwise` as an alternative."""
    match = re.fullmatch(r"\+?([0-9]{1,12}|[0-9]{1,3}(?:[,_][0-9]{3}){1,3})(?:\.0{1,2})?", text(value))
    number = int(re.sub("[,_]", "", match[1])) if match else 0
    if number < 1:
        alternative = f", or {otherwise!r}" if otherwise else ""
        raise InputError(f"{shown(value)} is not valid. Write a whole number from 1 up{alternative}.")
    return number


def chunks(value: object) -> int | str:
    return "auto" if word(value) == "auto" else count(value, "auto")


def group_size(value: object) -> int | str:
    """Return a group size or "channel". It also accepts -1, which other tools use for per-channel scales."""
    return "channel" if key_name(word(value)) in ("channel", "per_channel", "_1") else count(value, "channel")


def non_negative(value: object) -> float:
    try:
        number = float(text(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{shown(value)} is not valid. Write a number from 0 up, such as 0.1.")
    return number


def size(value: object) -> int:
    number = parse_size(text(value))
    if number < 1:
        raise InputError(f"{shown(value)} is less than one byte. Write a size such as 92MB or 2GiB.")
    return number


def seconds(value: object) -> float:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)\s*([a-z]*)", word(value))
    if not match or match[2] not in _SECONDS:
        raise InputError(f"{shown(value)} is not a length of time. Write seconds, or a unit: 90s, 30min, 2h, 7d.")
    return float(match[1]) * _SECONDS[match[2]]


def time_limit(value: object) -> float:
    if seconds(value) == 0:
        raise InputError("A time limit of 0 would stop every job. Write a longer one, such as 30min.")
    return seconds(value)


def device(value: object) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,3})?", word(value)):
        raise InputError(f"{shown(value)} is not a device. Write cpu, cuda or cuda:N.")
    return word(value)


def as_list(value: object) -> list[Any]:
    """Return the value as a list, wrapping a single value in one."""
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return list(value) if isinstance(value, list | tuple) else [value]


def words(value: object) -> tuple[str, ...]:
    """Return lower-cased names without repeats, from a list or from text separated by commas or spaces."""
    return tuple(dict.fromkeys(name for item in as_list(value) for name in re.findall(r"[^\s,;]+", word(item))))


def targets(value: object) -> tuple[str, ...]:
    names = words(value)
    if not names:
        raise InputError(f"The list is empty. Name a target, such as {DEFAULT_TARGET}.")
    return names


def shapes(value: object) -> tuple[Shape, ...]:
    names = words([str(item) if isinstance(item, Shape) else item for item in as_list(value)])
    if not 1 <= len(names) <= MAX_SHAPES:
        raise InputError(f"{len(names)} shapes are given. Give 1 to {MAX_SHAPES}, such as 256t1024c,1t1024c.")
    return tuple(dict.fromkeys(map(Shape.parse, names)))


def context(value: object) -> int:
    """Return a number of tokens. `8k` is 8,192."""
    match = re.fullmatch(r"([0-9]{1,6}) ?k", word(value))
    tokens = 1024 * int(match[1]) if match else count(value)
    if not 2 <= tokens <= MAX_CACHE:
        raise InputError(f"{shown(value)} is not valid. Write a number of tokens from 2 to {MAX_CACHE:,}.")
    return tokens


def cache_precision(value: object) -> str:
    spellings = {"f32": "fp32", "float32": "fp32", "f16": "fp16", "float16": "fp16", "i8": "int8"}
    return choice(spellings.get(word(value), value), ("fp32", "fp16", "int8"))


def code_reference(value: object) -> str:
    """Return a reference of the form `module:name` or `file.py:name`, after checking its syntax."""
    home, _, name = location(value).rpartition(":")
    is_module = all(part.isidentifier() for part in home.split("."))
    if not (is_module or home.endswith(".py")) or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{shown(value)} does not name Python code. Write module:name or file.py:name.")
    return f"{home}:{name}"
