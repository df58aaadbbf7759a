"""Parses the JSON of calibration files and preformatters, with errors that say where."""

import json

from llmc.errors import InputError


class _RepeatedKeyError(Exception):
    pass


def parse_json(text: str, where: str, *, one_line: bool = False) -> object:
    """`where` is the file's name, or with `one_line` the place of that line in its file."""
    try:
        # Not strict: a raw tab inside a string can only mean a tab.
        return json.loads(text, strict=False, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = where if one_line else f"{where}, line {error.lineno}"
        remedy = "Each line must be one whole JSON value." if one_line else "Correct it there."
        cause = error.msg.removesuffix(" at")
        raise InputError(f"{place}: not valid JSON ({cause} at column {error.colno}). {remedy}") from None
    except _RepeatedKeyError as error:
        raise InputError(f"{where}: the key {error} is repeated in one object. Keep one of them.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{where}: the JSON is nested too deeply, or holds a huge number. Remove that.") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in pairs:
        if key in fields:
            raise _RepeatedKeyError(repr(key[:40]))
        fields[key] = value
    return fields
