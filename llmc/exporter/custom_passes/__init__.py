"""The user's passes: loads them, puts them in their places, and names them when they fail."""

from llmc.exporter.custom_passes.collection import CustomPasses

__all__ = ["CustomPasses"]
