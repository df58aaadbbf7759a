"""How much memory, disk and computing this machine can give."""

import math
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

from llmc.compiler import linalg
from llmc.exporter.output_folder import existing_ancestor

# (mount, limit, usage, the statistics that count reclaimable file pages), for cgroups of version 2 and 1
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}
# The times of the two benchmarks below on the reference machine, where the time estimate was fitted.
_REFERENCE_LOOP_SECONDS, _REFERENCE_PRODUCT_SECONDS = 1.4e-3, 1.35e-3


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def free_memory() -> int:
    """Returns the bytes that this process could still allocate, within any container's limit."""
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def cgroup_headroom(
    membership: Path = Path("/proc/self/cgroup"), mounts: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yields the bytes left under the limit of this process's cgroup, and of each ancestor."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            mount, limit, usage, reclaimable = _CGROUP_FILES[controller]
            own = Path(group.lstrip("/"))
            for folder in (mounts / mount / level for level in (own, *own.parents)):
                with suppress(OSError, ValueError):  # no such file, or no limit ("max")
                    room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                    yield room + sum(int(statistics.get(name, 0)) for name in reclaimable)


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """Returns the cores that this process may run on, within any container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or no quota ("max")
        quota, period = map(int, quota_file.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def torch_cores() -> int:
    return min(usable_cores(), torch.get_num_threads())


@cache
def slowness() -> float:
    """Returns how many times longer one core takes than the reference machine's, for general code."""
    return _least_seconds(lambda: sum(number * number for number in range(30_000))) / _REFERENCE_LOOP_SECONDS


@cache
def product_slowness() -> float:
    """Returns the same for matrix products, which depend on the processor's vector instructions."""
    matrix, threads = torch.ones(384, 384), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _least_seconds(lambda: linalg.linear(matrix, matrix)) / _REFERENCE_PRODUCT_SECONDS
    finally:
        torch.set_num_threads(threads)


def _least_seconds(work: Callable[[], object]) -> float:
    """Returns the fastest of several short runs, which is the least disturbed by other processes."""
    seconds = []
    for _ in range(10):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return min(seconds)


def free_disk(path: Path) -> int:
    return shutil.disk_usage(existing_ancestor(path)).free


def same_disk(a: Path, b: Path) -> bool:
    return existing_ancestor(a).stat().st_dev == existing_ancestor(b).stat().st_dev
