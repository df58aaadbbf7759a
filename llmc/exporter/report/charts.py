"""The geometry of the report's charts, in the units of their SVG view box."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from llmc.units import MIB

WIDTH, LEFT, RIGHT, TOP = 860, 58, 848, 22

_NARROWEST_LABELLED_BAND = 14


@dataclass(frozen=True)
class Axis:
    """Values from 0 to `limit`, placed from `origin` to `end`."""

    limit: float
    origin: float
    end: float

    def place(self, value: float) -> float:
        return round(self.origin + (self.end - self.origin) * value / (self.limit or 1), 1)

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """Returns (position, label) for ticks at round values."""
        rough = (self.limit or 1) / most
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [(self.place(step * n), f"{step * n:,.6g}") for n in range(int(self.limit / step) + 1)]


def memory_chart(report: Mapping[str, Any], numbers: Mapping[str, int]) -> dict[str, Any]:
    """Returns the memory chart's geometry. `numbers` gives each stage's row in the table below the chart."""
    bottom, samples = 232, report["memory"]
    marks = {"budget": report["max_memory"], "predicted": report["predicted_peak_memory"]}
    # A budget far above the need would flatten the curve.
    marks = {name: size for name, size in marks.items() if size and size <= 8 * report["peak_memory"]}
    unit, seconds = ("min", 60) if report["seconds"] > 600 else ("s", 1)
    x = Axis(max([report["seconds"], *(time for time, _ in samples)]) / seconds, LEFT, RIGHT)
    y = Axis(1.1 * max([report["peak_memory"], *marks.values()]) / MIB, bottom, TOP)
    steps = "".join(f"H{x.place(time / seconds):g}V{y.place(size / MIB):.0f}" for time, size in samples)
    bands = []
    for stage in report["stages"]:
        start, end = x.place(stage["start"] / seconds), x.place((stage["start"] + stage["seconds"]) / seconds)
        if end - start >= _NARROWEST_LABELLED_BAND:
            bands.append({"x": start, "width": round(end - start, 1), "number": numbers[stage["name"]]})
    return {
        "bottom": bottom,
        "area": f"M{x.place(samples[0][0] / seconds) if samples else RIGHT} {bottom}{steps}H{RIGHT}V{bottom}",
        "x_ticks": [(place, f"{label} {unit}") for place, label in x.ticks(8)],
        "y_ticks": y.ticks(6),
        "marks": {name: y.place(size / MIB) for name, size in marks.items()},
        "bands": bands,
    }


def layer_chart(values: Sequence[tuple[int, float]]) -> dict[str, Any]:
    """Returns the geometry of a bar chart, with a bar for each (layer, value)."""
    bottom = 122
    y = Axis(1.08 * max(value for _, value in values), bottom, TOP)
    pitch = (RIGHT - LEFT) / len(values)
    width, every = min(0.72 * pitch, 48), math.ceil(len(values) / 32)
    bars = [
        {
            "layer": layer,
            "value": value,
            "middle": round(LEFT + pitch * (index + 0.5), 1),
            "top": y.place(value),
            "labelled": index % every == 0,
        }
        for index, (layer, value) in enumerate(values)
    ]
    return {"bottom": bottom, "y_ticks": y.ticks(5), "bars": bars, "bar_width": round(width, 1)}
