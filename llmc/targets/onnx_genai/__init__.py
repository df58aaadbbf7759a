"""A folder that `onnxruntime_genai.Model` loads as it is."""

from llmc.targets import lazy_target

__getattr__ = lazy_target(__name__, "OnnxGenAiTarget")
