"""`llmc pack`"""

from __future__ import annotations

from typing import Any

import click

from llmc.bundle.selection import chips_of
from llmc.cli.common import json_option, print_json, write_text
from llmc.runtime.bundle import Bundle
from llmc.units import format_size


@click.command("pack")
@click.argument("bundle")
@click.option("-o", "--output", metavar="DIR", required=True, help="The folder to write.")
@click.option(
    "-t", "--target", metavar="NAME", help="One of the bundle's targets.  [default: the chip's, or its first]"
)
@click.option("--soc", metavar="CHIP", help="The chip whose binaries to keep, or `none`.  [default: the only one]")
@click.option("--keep-portable", is_flag=True, help="Keep the portable graphs beside the chip's binaries.")
@click.option("--force", is_flag=True, help="Replace a bundle that is already in the folder.")
@json_option
def command(bundle: str, output: str, as_json: bool, **options: Any) -> None:
    """Copy the part of BUNDLE that one target needs on one chip, as a bundle of its own."""
    from llmc.exporter.packing import pack

    packed, whole = pack(bundle, output, **options), Bundle.open(bundle).size
    ((target, entry),) = packed.manifest.targets.items()
    chip = next(iter(chips_of(entry)), None)
    if as_json:
        sizes = {"files": len(packed.manifest.files), "size": packed.size, "source_size": whole}
        print_json({"path": str(packed), "target": target, "soc": chip, **sizes})
    else:
        what = f"{target} for {chip}" if chip else target
        write_text(f"Packed {what} into {packed}: {format_size(packed.size)} of {format_size(whole)}.\n")
