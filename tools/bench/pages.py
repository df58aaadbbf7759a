"""Writes results into the docs, between markers, and draws the charts."""

from __future__ import annotations

import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import psutil

from tools.bench.workspace import ROOT

DOCS = ROOT / "docs"


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range if there is more than one value."""
    middle = f"{statistics.median(values):,.{digits}f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Of runs that were made one after the other."""
    return spread([a / b for a, b in zip(numerators, denominators, strict=True)], 2)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    info = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    flags = {"avx512_bf16": ", AVX-512 with bfloat16", "avx512f": ", AVX-512", "avx2": ", AVX2"}
    vectors = next((text for flag, text in flags.items() if flag in info), "")
    memory = psutil.virtual_memory().total / 2**30
    return f"{psutil.cpu_count()} cores of {name[1] if name else platform.processor()}{vectors}, {memory:.0f} GiB"


def _pattern(block: str) -> re.Pattern[str]:
    return re.compile(rf"(<!-- bench: {re.escape(block)} -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def replace_block(page: Path, block: str, text: str) -> None:
    """Replaces what stands between `<!-- bench: BLOCK -->` and `<!-- end -->`."""
    if _pattern(block).search(before := page.read_text()):
        page.write_text(_pattern(block).sub(lambda match: f"{match[1]}{text}\n{match[3]}", before))


def publish(block: str, text: str) -> None:
    print(f"\n{block}\n{text}\n", flush=True)
    for page in DOCS.rglob("*.md"):
        replace_block(page, block, f"{text}\n\nOn {hardware()}.")


def read_table(block: str) -> list[list[str]]:
    """Returns the cells of a published table, row by row."""
    text = next(match[2] for page in DOCS.rglob("*.md") if (match := _pattern(block).search(page.read_text())))
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in text.splitlines() if line.startswith("|")]


def bar_chart(name: str, title: str, panels: Mapping[str, Mapping[str, float]]) -> None:
    """One panel for each measure, with a bar for each tool."""
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "llmc", "font.size": 10})
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, len(panels), figsize=(9, 2.2), sharey=True, layout="constrained")
    for axis, (measure, values) in zip(axes, panels.items(), strict=True):
        colours = ["#2563eb" if tool.startswith("llmc") else "#9ca3af" for tool in values]
        axis.bar_label(axis.barh(list(values), list(values.values()), color=colours), fmt="{:,.0f}", padding=3)
        axis.set(title=measure, xticks=[], xlim=(0, 1.2 * max(values.values())), frame_on=False)
        axis.tick_params(length=0)
    axes[0].invert_yaxis()
    figure.suptitle(title, fontweight="bold")
    (DOCS / "charts").mkdir(exist_ok=True)
    figure.savefig(DOCS / "charts" / f"{name}.svg", metadata={"Date": None})
