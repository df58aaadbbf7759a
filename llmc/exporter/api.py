"""`llmc.export`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Literal, overload

from llmc.exporter.driver import Export
from llmc.exporter.planning.plan import Plan
from llmc.inputs.options import make_options
from llmc.runtime.bundle import Bundle

Model = str | os.PathLike[str] | None


@overload
def export(
    model: Model = None, *, recipe: str | Path | None = None, dry_run: Literal[True], **options: Any
) -> Plan: ...
@overload
def export(model: Model = None, *, recipe: str | Path | None = None, **options: Any) -> Bundle: ...
def export(model: Model = None, *, recipe: str | Path | None = None, **options: Any) -> Plan | Bundle:
    """Writes a bundle and returns it as a `Bundle`. The keywords are the recipe keys, and override `recipe`.

    With `dry_run=True` it writes nothing, and returns the `Plan`.
    """
    with Export(make_options(recipe, model=model, **options)) as work:
        return work.plan() if work.options.dry_run else work.run()
