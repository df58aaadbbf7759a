"""Compiles the `openvino` target's static graphs to blobs for Intel's NPUs."""

from llmc.targets.openvino.npu.blobs import compiled_shapes, npu_graph
from llmc.targets.openvino.npu.chips import CHIPS, Npu
from llmc.targets.openvino.npu.compiler import PROPERTIES

__all__ = ["CHIPS", "PROPERTIES", "Npu", "compiled_shapes", "npu_graph"]
