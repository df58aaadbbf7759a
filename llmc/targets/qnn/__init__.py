"""Qualcomm's Hexagon NPU: integer ONNX graphs, and the context binaries that Qualcomm's compiler makes of them."""

from llmc.targets import lazy_target
from llmc.targets.qnn.options import OPTIONS

__all__ = ["OPTIONS"]
__getattr__ = lazy_target(__name__, "QnnTarget")
