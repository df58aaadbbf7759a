"""Keeps the memory use of a large look-up table down to the rows that are read."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from llmc.bundle.manifest import TargetEntry


def uncache_tables(folder: Path, target: TargetEntry, tied: bool = False) -> None:
    """Drops the target's large tables from the page cache, before an engine maps them.

    Linux caches a file that was written or read in bulk in blocks of up to 2 MiB, and maps a whole block for one row.
    A row that comes from the disk brings about 64 KiB. Tables that the head reads too are dropped only with `tied`.
    """
    for table in target.settings.get("mapped_tables", ()) if hasattr(os, "posix_fadvise") else ():
        if tied or not table["tied"]:
            # This is only a hint to the kernel, and the engine reports a missing file.
            with suppress(OSError), (folder / table["file"]).open("rb") as file:
                os.fdatasync(file.fileno())  # dirty pages would not be dropped
                os.posix_fadvise(file.fileno(), table["offset"], table["size"], os.POSIX_FADV_DONTNEED)


def row_type(columns: int, bits: int, group_size: int) -> np.dtype:
    """Returns the dtype of a table file's row: floats, or integers in whole groups and a float16 scale per group.

    A 4-bit integer is stored plus 8, and the even column takes the low half of a byte.
    """
    if bits > 8:
        return np.dtype([("values", f"<f{bits // 8}", (columns,))])
    groups = -(-columns // group_size)
    values = ("values", "u1" if bits == 4 else "i1", (-(-groups * group_size * bits // 8),))
    return np.dtype([values, ("scales", "<f2", (groups,))])


class HostTable:
    """A table that the runtime reads row by row, for an engine that would load all of it."""

    def __init__(self, folder: Path, entry: Mapping[str, Any]) -> None:
        self._paths = [folder / file for file in entry["files"]]
        self._rows_per_file: int = entry["rows_per_file"]
        self._columns, self._bits, self._group_size = entry["columns"], entry["bits"], entry["group_size"]
        self._row = row_type(self._columns, self._bits, self._group_size)

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        """Returns float32 [len(ids), columns]."""
        distinct, places = np.unique(ids, return_inverse=True)
        rows = self._read(distinct.tolist())
        values = rows["values"]
        if self._bits == 4:
            values = np.stack([values & 15, values >> 4], -1).reshape(len(rows), -1).astype(np.int8) - 8
        if self._bits <= 8:
            scales = np.repeat(rows["scales"].astype(np.float32), self._group_size, 1)
            values = values[:, : self._columns] * scales[:, : self._columns]
        return values.astype(np.float32)[places]

    def _read(self, ids: Sequence[int]) -> np.ndarray:
        places = (divmod(token, self._rows_per_file) for token in ids)
        rows = [np.fromfile(self._paths[file], self._row, 1, offset=row * self._row.itemsize) for file, row in places]
        return np.concatenate(rows)
