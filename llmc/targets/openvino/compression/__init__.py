"""`--method nncf`: NNCF's own weight compression, a few matrices at a time."""

from llmc.targets.openvino.compression.quantize import NncfQuantize, nncf_bytes

__all__ = ["NncfQuantize", "nncf_bytes"]
