"""Runs the stages of a `qnn-genai` folder without onnxruntime-genai, which gives only the last token's logits."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from llmc.bundle.manifest import GraphFile
from llmc.runtime.engines.base import LoadedGraph, Port
from llmc.runtime.engines.qnn import QnnEngine


class QnnGenAiEngine(QnnEngine):
    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        interface = self.interface_of(graph)
        shapes = {interface.name("state_in", state): state.tensor_shape(graph.cache) for state in interface.states}
        return _Reshaping(super().load(graph, device), shapes)


class _Reshaping:
    """A graph whose transposed keys are declared in the shape of the values. It takes them in their true shape."""

    def __init__(self, graph: LoadedGraph, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._graph = graph
        self.inputs: Mapping[str, Port] = {
            name: Port(shapes.get(name, port.shape), port.dtype) for name, port in graph.inputs.items()
        }

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return self._graph.run({name: array.reshape(self._graph.inputs[name].shape) for name, array in feed.items()})


ENGINE = QnnGenAiEngine
