"""Finds the recipes and calibration sets that ship with llmc."""

from pathlib import Path


def shipped_folder(name: str) -> Path:
    """Returns the folder `recipes` or `calibration_data`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    in_wheel = package / "shipped" / name
    return in_wheel if in_wheel.is_dir() else package.parent / name
