"""Decides how each matrix is stored, and rounds it."""

from llmc.passes.quantize.formats import Format, Formats, WeightRule
from llmc.passes.quantize.rounding import Quantize, with_matrices

__all__ = ["Format", "Formats", "Quantize", "WeightRule", "with_matrices"]
