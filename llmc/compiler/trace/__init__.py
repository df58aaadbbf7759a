"""Turns a transformers model into the IR, without reading a weight and without code for any one model."""

from llmc.compiler.trace.source import SourceNetwork
from llmc.compiler.trace.tracer import Trace, trace

__all__ = ["SourceNetwork", "Trace", "trace"]
