"""Calibrated weight quantization with GPTQ."""

from llmc.passes.quantize.gptq.walk import calibrate, calibrated_nodes

__all__ = ["calibrate", "calibrated_nodes"]
