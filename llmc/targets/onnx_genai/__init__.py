"""A folder that `onnxruntime_genai.Model` loads as it is."""

from llmc.targets.onnx_genai.target import OnnxGenAiTarget

TARGET = OnnxGenAiTarget
