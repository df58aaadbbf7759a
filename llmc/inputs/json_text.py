"""Parses the JSON of calibration files and preformatters, with errors that give the line and column."""

import json

from llmc.errors import InputError


class _RepeatedKeyError(Exception):
    pass


def parse_json(text: str, where: str, *, one_line: bool = False) -> object:
    """Return the parsed JSON. Errors start with `where`: the file's name or, with `one_line`, the line's location."""
    try:
        # Not strict: a raw tab inside a string can only mean a tab.
        return json.loads(text, strict=False, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = where if one_line else f"{where}, line {error.lineno}"
        raise InputError(f"{place}: not valid JSON at column {error.colno}. {_advice(error, one_line)}") from None
    except _RepeatedKeyError as error:
        raise InputError(f"{where}: the key {error} is repeated in one object. Keep one of them.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{where}: the JSON is nested too deeply, or holds a huge number. Remove that.") from None


def _advice(error: json.JSONDecodeError, one_line: bool) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not before and not rest:
        return "The file is empty."
    if rest.startswith("```"):
        return "Remove the Markdown fence (```)."
    if rest.startswith(("#", "//", "/*")):
        return "JSON has no comments, so remove this one."
    if (before.endswith(",") and rest.startswith(("]", "}"))) or rest.strip() == "," or "trailing comma" in error.msg:
        return "Remove the trailing comma."
    if rest.startswith(("'", "“", "‘")):
        return 'Put strings in plain double quotes (").'
    cause = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"{cause}. Each line must be one whole JSON value." if one_line else f"{cause}. Correct it there."


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in pairs:
        if key in fields:
            raise _RepeatedKeyError(repr(key[:40]))
        fields[key] = value
    return fields
