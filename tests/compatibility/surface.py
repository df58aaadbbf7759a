"""Describes llmc's public API, flags and recipe keys as JSON, and lists what a later description has lost."""

import dataclasses
import enum
import inspect
from importlib import import_module

import click

import llmc
from llmc.cli.main import main
from llmc.inputs.options import option_keys

# What the docs name, or a public call returns, that `llmc` itself does not export.
DOCUMENTED = {
    "llmc.runtime.chat": ["Chat"],
    "llmc.runtime.engines.base": ["Engine"],
}
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def describe():
    names = {f"llmc.{name}": getattr(llmc, name) for name in llmc.__all__ if name != "__version__"}
    for module, members in DOCUMENTED.items():
        names |= {f"{module}.{name}": getattr(import_module(module), name) for name in members}
    return {
        "python": {name: _describe(value) for name, value in sorted(names.items())},
        "commands": dict(_commands(main, "llmc")),
        "recipe_keys": sorted(option_keys()),
    }


def losses(released, present):
    """Each way in which a program written against `released` could fail on `present`."""
    found = [f"recipe key {key}" for key in released["recipe_keys"] if key not in present["recipe_keys"]]
    for command, flags in released["commands"].items():
        now = present["commands"].get(command, {})
        found += [f"{command} {flag}" for flag, kind in flags.items() if now.get(flag) != kind]
    for name, old in released["python"].items():
        found += _object_losses(name, old, present["python"].get(name))
    return found


def _describe(value):
    if not inspect.isclass(value):
        return {"parameters": _parameters(value)}
    members = {}
    for name in dir(value):
        owner = next((base for base in value.__mro__ if name in vars(base)), object)
        if not name.startswith("_") and owner.__module__.startswith("llmc"):
            member = getattr(value, name)
            members[name] = {
                "parameters": _parameters(member) if callable(member) and inspect.isroutine(member) else None
            }
    if dataclasses.is_dataclass(value):
        members |= {field.name: {"parameters": None} for field in dataclasses.fields(value)}
    return {
        "parameters": None if issubclass(value, BaseException | enum.Enum) else _parameters(value),
        "members": members,
        "abstract": sorted(getattr(value, "__abstractmethods__", ())),
        "bases": [base.__name__ for base in value.__mro__[1:] if base.__name__ in llmc.__all__],
    }


def _parameters(function):
    listed = inspect.signature(function).parameters.values()
    optional = [item.default is not item.empty or item.kind.name.startswith("VAR") for item in listed]
    return [f"{item.name} {item.kind.name}{' optional' * free}" for item, free in zip(listed, optional, strict=True)]


def _commands(command, path):
    flags = {}
    for parameter in command.params:
        kind = "argument" if isinstance(parameter, click.Argument) else "flag" if parameter.is_flag else "value"
        flags |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], kind)
    yield path, flags
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _commands(command.get_command(context, name), f"{path} {name}")


def _object_losses(name, old, new):
    if new is None:
        return [name]
    found = []
    if old["parameters"] is not None and not _takes_old_calls(old["parameters"], new["parameters"]):
        found.append(f"{name}: its parameters")
    found += [f"{name}: must now define {item}" for item in new.get("abstract", ()) if item not in old["abstract"]]
    found += [f"{name}: is no longer a {base}" for base in old.get("bases", ()) if base not in new["bases"]]
    for member, described in old.get("members", {}).items():
        found += _object_losses(f"{name}.{member}", described, new["members"].get(member))
    return found


def _takes_old_calls(old, new):
    if new is None:
        return False
    old, new = ([(*text.split()[:2], text.endswith(" optional")) for text in listed] for listed in (old, new))
    before, after = ([name for name, kind, _ in listed if kind in _POSITIONAL] for listed in (old, new))
    required_before, required_now = ({name for name, _, optional in listed if not optional} for listed in (old, new))
    kept = {name for name, _, _ in old} <= {name for name, _, _ in new}
    return kept and after[: len(before)] == before and required_now <= required_before
