"""Compares a stock runtime's handling of text with llmc's, which follows transformers."""

from llmc.targets.stock_text.comparison import applied_settings, warn_of_differences

__all__ = ["applied_settings", "warn_of_differences"]
