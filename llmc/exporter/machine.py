"""How much memory and disk this machine can give."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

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


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def free_memory() -> int:
    """What this process could still take, within any container's limit."""
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def cgroup_headroom(
    membership: Path = Path("/proc/self/cgroup"), mounts: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The bytes left under the limit of this process's group, and of each group above it."""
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


def free_disk(path: Path) -> int:
    return shutil.disk_usage(existing_ancestor(path)).free


def same_disk(a: Path, b: Path) -> bool:
    return existing_ancestor(a).stat().st_dev == existing_ancestor(b).stat().st_dev
