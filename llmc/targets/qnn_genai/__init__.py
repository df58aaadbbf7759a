"""A folder that onnxruntime-genai runs on Qualcomm's NPU, as a `decoder-pipeline` model."""

from llmc.targets import lazy_target
from llmc.targets.qnn.options import OPTIONS

__all__ = ["OPTIONS"]
__getattr__ = lazy_target(__name__, "QnnGenAiTarget")
