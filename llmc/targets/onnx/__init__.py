"""ONNX graphs for ONNX Runtime's CPU kernels."""

from llmc.targets import lazy_target

__getattr__ = lazy_target(__name__, "OnnxTarget")
