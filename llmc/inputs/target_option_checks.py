"""Parses and checks the part of an export's options that targets declare."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from llmc.errors import InputError
from llmc.inputs import values
from llmc.inputs.target_options import Catalog, ExportOptions, Method


class BadValueError(ValueError):
    """An invalid option value. `key` lets the caller add the recipe's file and line to the message."""

    def __init__(self, key: str, cause: object) -> None:
        super().__init__(str(cause))
        self.key = key


def resolve_declared(options: ExportOptions, common_methods: Collection[str]) -> None:
    """Replace the extra attributes by their parsed values or defaults, and check them against the chosen targets."""
    catalog, given = Catalog(options.targets), options.model_extra
    assert given is not None
    if options.method not in (None, *common_methods, *catalog.methods) or given.keys() - catalog.options.keys():
        catalog = Catalog(options.targets, installed=True)  # to say which target the method or option needs
    taken = {*type(options).model_fields, *dir(type(options)), "recipe"}
    _refuse_clashes(catalog, options.targets, taken, common_methods)
    refuse_unknown(given, [*type(options).model_fields, *catalog.options])
    declared = [option for name, option in catalog.options.items() if name not in taken]
    for option in declared:
        try:
            value = given.get(option.name)
            given[option.name] = option.default if value is None else option.parse(value)
        except InputError as error:
            raise BadValueError(option.name, error) from None

    if options.method is not None and options.method not in common_methods:
        if options.method not in catalog.methods:
            choices = ", ".join([*common_methods, *catalog.methods])
            raise BadValueError("method", f"{values.shown(options.method)} is not known. Choose from: {choices}.")
        _check_method(catalog.methods[options.method], catalog, options.targets)
    for option in (option for option in declared if option.of(options) != option.default):
        if option.check:
            option.check(options)
        if not option.only_warns and set(owners := catalog.owners(option)).isdisjoint(options.targets):
            raise InputError(f"{option.name} is for target {' or '.join(owners)}. Add -t {owners[0]}, or remove it.")


def refuse_unknown(keys: Iterable[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            raise InputError(f"Unknown option {key!r}. {values.suggestion(key, known)}")


def _check_method(method: Method, catalog: Catalog, chosen: Iterable[str]) -> None:
    owners = catalog.owners(method)
    if others := [name for name in chosen if name not in owners]:
        raise InputError(
            f"Method {method.name} works for {method.vendor or ' and '.join(owners)} only, not for "
            f"{', '.join(others)}. Export with -t {owners[0]} alone, or use --method gptq."
        )


def _refuse_clashes(catalog: Catalog, chosen: Collection[str], keys: Collection[str], methods: Collection[str]) -> None:
    for declared in (item for item in catalog.declarations if item.target in chosen):
        clashes = [item.name for item in declared.options if item.name in keys or item != catalog.options[item.name]]
        clashes += [
            item.name for item in declared.methods if item.name in methods or item != catalog.methods[item.name]
        ]
        if clashes:
            raise InputError(
                f"Target {declared.target} declares {clashes[0]!r}, which means something else to llmc or to another "
                "chosen target. Rename it, or export the targets one at a time."
            )
