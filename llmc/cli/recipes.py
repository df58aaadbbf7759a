"""`llmc recipes`."""

from __future__ import annotations

import click

from llmc.cli.common import json_option, print_json
from llmc.errors import InputError


@click.command("recipes")
@click.argument("name", required=False)
@json_option
def command(name: str | None, as_json: bool) -> None:
    """List the shipped recipes, or print one.

    Use one with `llmc export -r NAME`, or start your own with `llmc recipes NAME > mine.yaml`.
    """
    from llmc.inputs.recipe import describe_recipe, shipped_name, shipped_recipes
    from llmc.inputs.values import suggestion

    recipes = shipped_recipes()
    if name is None:
        listing = {known: describe_recipe(path) for known, path in recipes.items()}
        if as_json:
            print_json({"recipes": [{"name": known, "description": text} for known, text in listing.items()]})
        else:
            width = max(map(len, listing), default=0)
            click.echo("\n".join(f"{known:<{width}}  {text}" for known, text in listing.items()))
        return
    path = recipes.get(shipped_name(name))
    if path is None:
        raise InputError(f"No shipped recipe is called {name!r}. {suggestion(shipped_name(name), recipes)}")
    text = path.read_text(encoding="utf-8")
    if as_json:
        print_json({"name": path.stem, "description": describe_recipe(path), "text": text})
    else:
        click.echo(text, nl=False)
