"""`llmc.export`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from llmc.exporter.driver import Export
from llmc.exporter.plan import Plan
from llmc.inputs.options import make_options
from llmc.runtime.bundle import Bundle


def export(model: str | os.PathLike[str] | None = None, *, recipe: str | Path | None = None, **options: Any) -> Any:
    """Writes a bundle and returns it as a `Bundle`. The keywords are the recipe keys, and override `recipe`.

    With `dry_run=True` it writes nothing, and returns the `Plan`.
    """
    with Export(make_options(recipe, model=model, **options)) as work:
        result: Plan | Bundle = work.plan() if work.options.dry_run else work.run()
    return result
