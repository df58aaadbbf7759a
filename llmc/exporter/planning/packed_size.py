"""A target's packed size on the chip where it is largest, which is what `--max-size` limits."""

from __future__ import annotations

from collections.abc import Mapping

from llmc.bundle.manifest import TargetEntry
from llmc.bundle.selection import chips_of, select_files
from llmc.exporter.compilation import Lowered
from llmc.runtime.self_test.probe import probe_bytes


def packed_size(entry: TargetEntry, sizes: Mapping[str, int]) -> int:
    """Returns the largest total of `sizes` that `llmc pack` would keep for any one chip."""
    chips: list[str | None] = [*chips_of(entry)]
    return max(sum(sizes[name] for name in select_files(entry, sizes, chip)) for chip in chips or [None])


def planned_packed_size(item: Lowered) -> int:
    """Returns `packed_size` from the jobs' predictions. A job's files are all kept, or all left out."""
    sizes = {item.target.path(job.makes[0] if job.makes else job.name): job.size for job in item.build.jobs}
    return packed_size(item.build.entry, sizes) + item.size - sum(sizes.values()) + planned_probe_size(item)


def planned_probe_size(item: Lowered) -> int:
    """Returns the size of the self-test's probe, which only an export that verifies writes."""
    stages = item.program.stages if item.build.entry.stages else ()
    widths = [stage.graph.output.size for stage in stages if stage.role != "head"]
    return probe_bytes(widths, len(stages) - len(widths)) if item.target.options.verify else 0
