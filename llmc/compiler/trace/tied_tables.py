"""Keeps an embedding tied to the head when the model redirects a few token ids to another row."""

from __future__ import annotations

import torch

from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import ArrayWeight, ComputedWeight, Weight, origin, slice_rows


def keep_tied(graph: Graph) -> Graph:
    """Returns a graph that looks up the head's own matrix, and patches the redirected tokens afterwards.

    Gemma 4 reads the padding row for its image and audio tokens. A copy of the table with those rows replaced would be
    stored beside the head.

    embedding(ids, copy)  ->  (embedding(ids, table) - row) * embedding(ids, flags) + row

    A redirected token has the flag 0, so its values stay inside activation ranges that were measured without it.
    """
    matrices = {node.weight for node in graph.find("linear")}

    def patch(node: Node) -> Node | None:
        found = _redirection(node.weight) if node.op == "embedding" else None
        if found is None or found[0] not in matrices:
            return None
        table, row, flags = found
        flag = node.with_weights(weight=flags).replace(module=f"{node.module}.redirected")
        values = ComputedWeight(torch.flatten, slice_rows(table, row, row + 1), shape=node.shape)
        padding = node.beside("constant", weights={"weight": values})
        offset = node.beside("sub", node.with_weights(weight=table), padding)
        return node.beside("add", node.beside("mul", offset, flag), padding)

    return graph.rewrite(patch)


def _redirection(weight: Weight) -> tuple[Weight, int, Weight] | None:
    """Returns the table, the row and a column of flags, if `weight` is a table with some rows replaced by one row."""
    runs = [(*origin(part), part.rows) for part, _, _ in getattr(weight, "spans", ())]
    if len({table for table, _, _ in runs}) != 1 or runs[0][0].shape != weight.shape:
        return None
    rows = torch.cat([torch.arange(start, start + count) for _, start, count in runs])
    moved = rows != torch.arange(len(rows))
    if len(rows[moved].unique()) != 1:
        return None
    return runs[0][0], int(rows[moved][0]), ArrayWeight(~moved[:, None], "redirected")
