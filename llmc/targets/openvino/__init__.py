"""OpenVINO IR for Intel's CPU, GPU and NPU plugins."""

from llmc.targets import lazy_target
from llmc.targets.openvino.options import METHODS, OPTIONS

__all__ = ["METHODS", "OPTIONS"]
__getattr__ = lazy_target(__name__, "OpenVinoTarget")
