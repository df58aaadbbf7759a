"""Checks the calls of tools that are marked `strict`, where the model was free to write any."""

from __future__ import annotations

from collections.abc import Sequence

from jsonschema import Draft202012Validator, SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable

from llmc.server.errors import ApiError
from llmc.server.requests import Function, Object


class StrictTools:
    def __init__(self, functions: Sequence[Function]) -> None:
        self._validators = {}
        for function in (function for function in functions if function.strict):
            try:
                Draft202012Validator.check_schema(function.parameters)
            except SchemaError as error:
                message = f"The parameters of {function.name} are not a JSON schema: {error.message:.200}."
                raise ApiError(message, param="tools") from None
            # With an empty registry, a `$ref` never makes the server fetch a URL.
            self._validators[function.name] = Draft202012Validator(function.parameters, registry=Registry())

    def allows(self, function: Object) -> bool:
        validator = self._validators.get(function["name"])
        try:
            return validator is None or validator.is_valid(function["arguments"])
        except Unresolvable as error:
            message = f"The parameters of {function['name']} refer to {error.ref:.200}. Define it in $defs instead."
            raise ApiError(message, param="tools") from None
