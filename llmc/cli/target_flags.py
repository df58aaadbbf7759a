"""The flags of `llmc export` that come from the options that targets declare."""

from collections.abc import Sequence
from itertools import pairwise, takewhile
from pathlib import Path

import click

from llmc.inputs.target_options import Catalog
from llmc.target_names import BUILT_IN_TARGETS

_METAVARS = {int: "N", float: "X", Path: "PATH"}


def target_flags(catalog: Catalog, present: Sequence[click.Parameter]) -> list[click.Parameter]:
    """Returns a flag for each declared option whose name is not taken by one of `present`."""
    taken = {*_spellings(present), *(parameter.name for parameter in present)}
    flags: list[click.Parameter] = []
    for option in catalog.options.values():
        if taken.isdisjoint((option.name, option.flag)):
            spelling = f"{option.flag}/{option.off_flag}" if option.type is bool else option.flag
            metavar = option.metavar or "|".join(map(str, option.choices)) or _METAVARS.get(option.type)  # type: ignore[call-overload]
            text = f"{option.help} [for: {', '.join(catalog.owners(option))}]"
            flags.append(click.Option([spelling, option.name], default=None, metavar=metavar, help=text))
    return flags


def method_help(catalog: Catalog) -> str:
    """Returns the targets' own methods, formatted to continue the list in the help of `--method`."""
    methods = catalog.methods.values()
    return "".join(f", {item.name} ({item.vendor or ' and '.join(catalog.owners(item))} only)" for item in methods)


def needs_installed_targets(args: Sequence[str], present: Sequence[click.Parameter]) -> bool:
    """Returns whether a command line has an unknown flag, or asks for help on a target that is not built in.

    Only then are installed targets imported for their flags, because that can take seconds.
    """
    words = [part for arg in takewhile(lambda arg: arg != "--", args) for part in arg.split("=", 1)]
    named = [word for flag, word in pairwise(words) if flag in ("-t", "--target")]
    if any(word.startswith("--") and word not in _spellings(present) for word in words):
        return True
    return not {"-h", "--help"}.isdisjoint(words) and any(name.lower() not in BUILT_IN_TARGETS for name in named)


def _spellings(parameters: Sequence[click.Parameter]) -> set[str]:
    return {flag for parameter in parameters for flag in (*parameter.opts, *parameter.secondary_opts)}
