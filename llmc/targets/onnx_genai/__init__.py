"""A folder that `onnxruntime_genai.Model` loads as it is."""

from llmc.targets import lazy_target
from llmc.targets.onnx_genai.options import OPTIONS

__all__ = ["OPTIONS"]
__getattr__ = lazy_target(__name__, "OnnxGenAiTarget")
