"""ONNX graphs for ONNX Runtime's CPU kernels."""

from llmc.targets.onnx.target import OnnxTarget

TARGET = OnnxTarget
