"""Loads the user's passes, orders them among the built-in ones, and names them in errors."""

from llmc.exporter.custom_passes.collection import CustomPasses

__all__ = ["CustomPasses"]
