"""`llmc passes`."""

from __future__ import annotations

from typing import Any

import click

from llmc.cli.common import json_option, print_json, write_text

_SECTIONS = {
    "shared": "For all targets, in order:",
    "target": "For each target that has them, in order:",
    "installed": "Installed, to name with --pass or in a recipe:",
}


@click.command("passes")
@click.argument("name", required=False)
@json_option
def command(name: str | None, as_json: bool) -> None:
    """List the compiler's passes and the installed ones, or describe one.

    NAME is a name from the list, module:Class or file.py:Class. `before` and `after` in a recipe take these names.
    """
    from llmc.exporter.custom_passes.listing import describe_pass, list_passes

    if name is not None:
        found = describe_pass(name)
        if as_json:
            print_json(found)
        else:
            write_text(_in_full(found))
        return
    passes = list_passes()
    if as_json:
        print_json({"passes": passes})
        return
    width = max(len(item["name"]) for item in passes)
    for kind in dict.fromkeys(item["kind"] for item in passes):
        lines = [f"  {item['name']:<{width}}  {item['summary']}" for item in passes if item["kind"] == kind]
        write_text("\n".join([_SECTIONS[kind], *lines, ""]))


def _in_full(found: dict[str, Any]) -> str:
    lines = [found["name"], "", found["description"]]
    if found["place"]:
        lines += ["", f"Runs {found['place']}." + (" Changes the model on purpose." if found["changes_model"] else "")]
    for option in found["options"]:
        default = "required" if option["required"] else f"default {option['default']}"
        lines.append(f"  {option['name']}: {option['type']}, {default}")
    return "\n".join([*lines, ""])
