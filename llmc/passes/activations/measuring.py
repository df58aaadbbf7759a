"""Measures every node of the whole model on calibration data, once: the figures are kept in the work cache."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor

from llmc.compiler.cache import digest
from llmc.compiler.code_identity import package_identity
from llmc.compiler.interpreter import Batch
from llmc.compiler.ir import Graph, Node
from llmc.compiler.pipeline import Context
from llmc.compiler.structure import crop_positions

_KIND, _FILE = "activations", "figures.json"


class Meter(Protocol):
    def __call__(self, node: Node, value: Tensor, batch: Batch) -> None: ...

    def figures(self, node: Node) -> Any:
        """JSON-able."""


def measure(
    graph: Graph, context: Context, tokens: int, make_meter: Callable[[Graph], Meter], title: str
) -> dict[Node, Any]:
    calibration = context.calibration.limited(tokens)
    # Other shapes only lengthen the position tables, which must not change the key.
    cropped = graph.rewrite(crop_positions(max(map(len, calibration.sequences))))
    key = digest(title, cropped.key, calibration.key, package_identity("passes/activations", "compiler/ir"))
    if folder := context.cache.get(_KIND, key):
        figures = json.loads((folder / _FILE).read_text())
    else:
        meter = make_meter(graph)
        calibration.observe(graph, meter, title)
        figures = [meter.figures(node) for node in graph]
        with context.cache.put(_KIND, key, title) as folder:
            (folder / _FILE).write_text(json.dumps(figures))
    return dict(zip(graph, figures, strict=True))
