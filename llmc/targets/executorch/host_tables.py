"""Keeps large look-up tables out of the embedding's file, because ExecuTorch writes and loads a file's weights whole.

Each goes into flat files of rows, and the runner gives the embedding's method the rows of a step as one more input.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from llmc.compiler.ir import Node, Stage
from llmc.compiler.structure import even_ranges
from llmc.compiler.weights import ArrayWeight, QuantizedWeight, Weight, pack_nibbles
from llmc.runtime.engines.tables import row_type
from llmc.targets.base import Job
from llmc.targets.executorch import costs
from llmc.targets.executorch.form import HOST_ROWS
from llmc.targets.tables import LARGE_TABLE
from llmc.targets.weight_files import writing_memory, writing_seconds


def host_tables(embedding: Stage, limit: int) -> list[Weight]:
    """Returns the tables to store outside the `.pte`: large extra ones, and any that take it over `limit` bytes."""
    first, *others = dict.fromkeys(node.weight for node in embedding.graph.find("embedding"))
    hosted = [table for table in others if table.nbytes >= LARGE_TABLE]
    for table in sorted([first, *others], key=lambda table: -table.nbytes):
        if table not in hosted and costs.embedding_bytes(without_tables(embedding, hosted)) > limit:
            hosted.append(table)
    return hosted


def without_tables(stage: Stage, tables: Sequence[Weight]) -> Stage:
    """Returns the stage with a one-row placeholder for each table, named after the input that takes its rows."""
    stand_ins = {
        table: ArrayWeight(torch.full((1, table.shape[1]), number), f"{HOST_ROWS}{number:04}")
        for number, table in enumerate(tables)
    }

    def rule(node: Node) -> Node | None:
        hosted = node.op == "embedding" and node.weight in stand_ins
        return node.with_weights(weight=stand_ins[node.weight]) if hosted else None

    return replace(stage, graph=stage.graph.rewrite(rule)) if tables and stage.role == "embedding" else stage


@dataclass(frozen=True)
class TableFiles:
    """One table, in as few files of at most `limit` bytes as will hold it."""

    name: str
    table: Weight
    limit: int

    @property
    def layout(self) -> dict[str, int]:
        columns, grid = self.table.shape[1], getattr(self.table, "grid", None)
        return {"columns": columns, "bits": self.table.bits, "group_size": (grid and grid.group_size) or columns}

    @property
    def parts(self) -> dict[str, range]:
        rows, most = self.table.rows, max(1, self.limit // row_type(**self.layout).itemsize)
        step = even_ranges(rows, -(-rows // most))[0][1]
        return {f"{self.name}-{start // step}": range(start, min(start + step, rows)) for start in range(0, rows, step)}

    def entry(self, folder: str) -> dict[str, Any]:
        """Returns what the manifest says of the table."""
        files = [f"{folder}/{name}.bin" for name in self.parts]
        return {"files": files, "rows_per_file": len(next(iter(self.parts.values()))), **self.layout}

    def jobs(self) -> list[Job]:
        row = row_type(**self.layout)
        return [
            Job(
                name,
                partial(_write, self.table, rows, self.layout, f"{name}.bin"),
                makes=(f"{name}.bin",),
                memory=writing_memory([self.table]),
                size=len(rows) * row.itemsize,
                work=writing_seconds(len(rows) * self.table.shape[1]),
                stored={name: len(rows) * row.itemsize},
            )
            for name, rows in self.parts.items()
        ]


def _write(table: Weight, rows: range, layout: dict[str, int], file: str, folder: Path) -> None:
    with (folder / file).open("wb") as output:
        for start in rows[:: table.tile_rows]:
            stop = min(start + table.tile_rows, rows.stop)
            tile = np.empty(stop - start, row_type(**layout))
            if isinstance(table, QuantizedWeight):
                integers, scales = table.read_quantized(start, stop)
                integers = pad(integers, (0, -table.shape[1] % layout["group_size"]))
                tile["values"] = pack_nibbles(integers, 8) if table.bits == 4 else integers.numpy()
                tile["scales"] = scales.numpy()
            else:
                tile["values"] = table.read_rows(start, stop).numpy()
            output.write(tile.tobytes())
