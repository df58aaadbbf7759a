"""Finds a program's large look-up tables, and predicts the memory of reading rows from them."""

from __future__ import annotations

from llmc.compiler.ir import Program, Stage
from llmc.compiler.weights import Weight, origin
from llmc.units import KIB, MIB

LARGE_TABLE = 16 * MIB
_MAPPED_AROUND_A_ROW = 80 * KIB  # Linux maps 64 KiB at a time, and some rows straddle two such blocks
_LIVE_COPIES = 8  # of a row in float32, while it is decoded


def large_tables(program: Program) -> dict[Weight, bool]:
    """Returns each large look-up table, and whether the head is tied to it."""
    matrices = {origin(node.weight)[0] for node in program.find("linear")}
    tables = (origin(node.weight)[0] for node in program.find("embedding"))
    return {table: table in matrices for table in tables if table.nbytes >= LARGE_TABLE}


def mapped_bytes(table: Weight, rows: int) -> int:
    """Returns the resident part of a mapped table, with its scales, after `rows` look-ups."""
    if table.nbytes < LARGE_TABLE:
        return table.nbytes
    return min(table.nbytes, rows * (2 * _MAPPED_AROUND_A_ROW + table.nbytes // table.rows))


def embedding_memory(stage: Stage, per_matrix_byte: float) -> int:
    """Returns the memory to run the embedding stage in its widest shape, on an engine that memory-maps its tables."""
    tokens = max((shape.tokens for shape in stage.shapes), default=1)
    tables = {node.weight for node in stage.graph.find("embedding")}
    matrices = sum(weight.nbytes for weight in stage.graph.weights if weight not in tables)
    values = _LIVE_COPIES * 4 * tokens * max(node.size for node in stage.graph)
    return sum(mapped_bytes(table, 2 * tokens) for table in tables) + int(per_matrix_byte * matrices) + values
