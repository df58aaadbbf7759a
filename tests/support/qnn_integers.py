"""Reads the integers back from a qnn bundle's portable graphs, which are what Qualcomm's compiler was given.

The context binaries are in a closed format. The tests compare their outputs with these graphs' instead.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from llmc.runtime.bundle import Bundle


def read_integers(bundle, roles=("chunk", "head")) -> list[np.ndarray]:
    """int8 [rows, columns] for each matrix product, in running order. `bundle` is a Bundle or its folder."""
    bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(Path(bundle))
    stages = [stage for stage in bundle.manifest.targets["qnn"].stages if stage.role in roles]
    return [matrix for stage in stages for matrix in _matrices(onnx.load(bundle.path / stage.graphs[0].file).graph)]


def _matrices(graph):
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    makers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.op_type == "Gemm":
            yield numpy_helper.to_array(tensors[makers[node.input[1]].input[0]]).astype(np.int8)
        elif node.op_type == "MatMulNBits":
            packed = numpy_helper.to_array(tensors[node.input[1]])
            yield np.stack([packed & 15, packed >> 4], -1).reshape(len(packed), -1).astype(np.int8) - 8
