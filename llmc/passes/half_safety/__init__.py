"""Makes a model safe for a device that computes in float16."""

from llmc.passes.half_safety.safety import HalfSafety

__all__ = ["HalfSafety"]
