"""`llmc cache`."""

from __future__ import annotations

import time
from dataclasses import asdict

import click

from llmc.cli.common import json_option, print_json
from llmc.errors import InputError
from llmc.units import format_size


@click.group("cache", invoke_without_command=True)
@click.option("--entries", "each_entry", is_flag=True, help="List each entry, not only the totals.")
@json_option
@click.pass_context
def command(context: click.Context, each_entry: bool, as_json: bool) -> None:
    """Show or prune the cache of resumable work.

    LLMC_CACHE names its folder, which is ~/.cache/llmc by default.
    """
    context.meta["cache.as_json"] = as_json
    if context.invoked_subcommand is not None:
        return
    from llmc.compiler.work_cache import WorkCache

    with WorkCache() as cache:
        entries = cache.entries()
    size = sum(entry.size for entry in entries)
    if as_json:
        print_json({"folder": str(cache.root), "size": size, "entries": [asdict(entry) for entry in entries]})
        return
    click.echo(f"{cache.root}: {_entries(len(entries))}, {format_size(size)}")
    for kind in sorted({entry.kind for entry in entries}):
        group = [entry for entry in entries if entry.kind == kind]
        total = format_size(sum(entry.size for entry in group))
        click.echo(f"  {kind:<16} {_entries(len(group)):>13} {total:>10}  last used {_date(group[-1].last_used)}")
        for entry in group if each_entry else ():
            label = entry.label + (" (in use)" if entry.in_use else "")
            click.echo(f"    {entry.key[:12]:<12} {format_size(entry.size):>10}  {_date(entry.last_used)}  {label}")


@command.command("prune")
@click.option(
    "--max-size", metavar="SIZE", help="Remove the least recently used entries until this much is left (5GB)."
)
@click.option("--older-than", metavar="TIME", help="Remove entries not used for this long (30d, 12h).")
@click.option("--all", "everything", is_flag=True, help="Remove every entry.")
@json_option
@click.pass_context
def prune(
    context: click.Context, max_size: str | None, older_than: str | None, everything: bool, as_json: bool
) -> None:
    """Remove cache entries, except those that a running export is using."""
    from llmc.compiler.work_cache import WorkCache
    from llmc.inputs.values import seconds
    from llmc.units import parse_size

    if everything == (max_size is not None or older_than is not None):
        raise InputError("Say what to remove: --all, or else --max-size 5GB, --older-than 30d or both.")
    # `--older-than 30` means days to most people, and as seconds it would remove everything.
    if older_than is not None and not older_than.strip()[-1:].isalpha():
        raise InputError(f"--older-than {older_than} needs a unit, as in 30d, 12h or 45min.")
    size_limit = None if max_size is None else parse_size(max_size)
    age_limit = None if older_than is None else seconds(older_than)
    with WorkCache() as cache:
        removed = cache.prune(size_limit, age_limit)
        left = cache.entries()
    freed, size = (sum(entry.size for entry in group) for group in (removed, left))
    in_use = sum(entry.in_use for entry in left)
    if as_json or context.meta["cache.as_json"]:
        print_json({"removed": len(removed), "freed": freed, "left": len(left), "size": size, "in_use": in_use})
        return
    note = f", {in_use} in use by a running export" if in_use else ""
    click.echo(
        f"Removed {_entries(len(removed))} ({format_size(freed)}). Left: {len(left)} ({format_size(size)}){note}."
    )


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"


def _date(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(timestamp))
