"""Reads checkpoints that are already quantized. Each packed matrix appears as one tensor under its usual name."""

from llmc.compiler.checkpoint.quantized.packed import IntegerTensor, PackedTensor, Scheme
from llmc.compiler.checkpoint.quantized.schemes import is_activation_scale, read_scheme, unpacked

__all__ = [
    "IntegerTensor",
    "PackedTensor",
    "Scheme",
    "is_activation_scale",
    "read_scheme",
    "unpacked",
]
