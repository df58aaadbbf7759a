"""Runs calibration text through a graph a few matrices at a time, so that memory does not grow with the model."""

from llmc.compiler.calibration.data import Calibration, ChannelStatistics
from llmc.compiler.calibration.stream import Stream, linear_groups

__all__ = ["Calibration", "ChannelStatistics", "Stream", "linear_groups"]
