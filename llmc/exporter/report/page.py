"""`report.html`: `report.json` as one page, with no script and nothing to fetch."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from llmc.exporter.report import charts
from llmc.units import format_duration, format_memory, format_size

_TEMPLATE = Path(__file__).with_name("report.html.jinja")


def render_report(report: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "duration": format_duration,
        "memory": format_memory,
        "size": format_size,
        "percent": _percent,
        "ranges": _ranges,
    }
    stages, layers = _stage_totals(report["stages"]), report["layers"]
    errors = [(row["layer"], 100 * row["error"]) for row in layers if _is_number(row["error"])]
    page = environment.from_string(_TEMPLATE.read_text("utf-8")).render(
        report=report,
        checks=(report["verification"] or {}).get("targets", {}),
        stages=stages,
        frame=charts,
        memory=charts.memory_chart(report, {stage["name"]: n for n, stage in enumerate(stages, 1)}),
        errors=errors and charts.layer_chart(errors),
        bits=layers and charts.layer_chart([(row["layer"], row["bits"]) for row in layers]),
        formats=_formats(layers),
    )
    return re.sub(r"\n\s+", "\n", page) + "\n"  # the page counts towards --max-size


def _stage_totals(stages: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns one row per stage name, adding up a stage that ran several times."""
    totals: dict[str, dict[str, Any]] = {}
    for stage in stages:
        total = totals.setdefault(stage["name"], {"name": stage["name"], "seconds": 0, "peak_memory": 0})
        total["seconds"] += stage["seconds"]
        total["peak_memory"] = max(total["peak_memory"], stage["peak_memory"])
    return list(totals.values())


def _formats(layers: Iterable[Mapping[str, Any]]) -> dict[str, dict[str, list[int]]]:
    """Returns the layers that use each format, as {matrix: {storage: layers}}."""
    found: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in layers:
        for matrix, storage in row["formats"].items():
            found[matrix][storage].append(row["layer"])
    return found


def _ranges(numbers: Sequence[int]) -> str:
    """Formats numbers with consecutive runs collapsed into ranges."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _percent(share: float) -> str:
    return "under 0.001%" if 0 < share < 1e-5 else f"{100 * share:.3g}%"


def _is_number(value: Any) -> bool:
    return value is not None and math.isfinite(value)
