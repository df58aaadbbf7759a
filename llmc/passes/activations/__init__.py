"""Passes for targets whose activations are integers on fixed grids."""

from llmc.passes.activations.ranges import ObserveRanges

__all__ = ["ObserveRanges"]
