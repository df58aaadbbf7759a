"""JSON Schema ignores keys that it does not know, so a misspelling or an example in its place would allow anything."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from llmc.errors import InputError

log = logging.getLogger("llmc")

_NAME_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_HOLD_SCHEMAS |= {"not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
_RULES = {"type", "enum", "const", "$ref", "required", "pattern", "format", "multipleOf", "uniqueItems"}
_RULES |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "dependencies", "dependentRequired"}
_RULES |= {bound + what for bound in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_RULES |= _NAME_SCHEMAS | _HOLD_SCHEMAS
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "discriminator"}


def check_keywords(schema: Any) -> None:
    """Raises if the schema has keys and no rule. Warns of any key that is neither a rule nor a note."""
    if not isinstance(schema, Mapping) or (schema and not schema.keys() & _RULES):
        raise InputError('That is not a JSON schema. Give an object such as {"type": "object", "properties": {...}}.')
    if unknown := ", ".join(dict.fromkeys(map(repr, _unknown_keys(schema)))):
        log.warning("These are not rules of JSON Schema, so they have no effect: %.200s. Check the spelling.", unknown)


def _unknown_keys(schema: Any) -> Iterator[Any]:
    if isinstance(schema, list | tuple):
        for item in schema:
            yield from _unknown_keys(item)
    elif isinstance(schema, Mapping):
        for key, value in schema.items():
            if key in _NAME_SCHEMAS and isinstance(value, Mapping):
                yield from _unknown_keys(list(value.values()))
            elif key in _HOLD_SCHEMAS:
                yield from _unknown_keys(value)
            elif key not in _RULES and key not in _NOTES and not str(key).startswith(("$", "x-")):
                yield key
