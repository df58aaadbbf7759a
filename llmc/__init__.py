"""llmc, an ahead-of-time compiler for language models."""

from importlib import import_module
from typing import Any

from llmc.errors import Error, InputError, QualityError, UnsupportedError
from llmc.version import __version__

# Imported on first use, so that the runtime works where torch is not installed.
_HOMES = {
    "Bundle": "llmc.runtime.bundle",
    "Session": "llmc.runtime.session",
    "load": "llmc.runtime.bundle",
    "export": "llmc.exporter.api",
    "verify": "llmc.verification.api",
}

# For passes and targets: see docs/passes.md.
_EXTENSION_API = {
    "llmc.compiler.calibration": ("Calibration", "ChannelStatistics"),
    "llmc.compiler.capabilities": ("Capabilities",),
    "llmc.compiler.interpreter": ("run_graph", "run_outputs", "run_program"),
    "llmc.compiler.ir": ("Graph", "GraphError", "Node", "Program", "Stage", "format_graph", "format_program"),
    "llmc.compiler.pipeline": ("Context", "Pass"),
    "llmc.compiler.structure": ("chain", "position_switch", "split_sections"),
    "llmc.compiler.weights": (
        *("Weight", "ArrayWeight", "ComputedWeight", "HalfWeight", "MappedWeight", "TransposedWeight"),
        *("Grid", "QuantizedArray", "QuantizedTile", "QuantizedWeight", "RoundedWeight"),
        *("concat_rows", "origin", "slice_rows"),
    ),
    "llmc.inputs.precision": ("Precision",),
    "llmc.inputs.target_options": ("Method", "Option"),
    "llmc.passes.quantize.formats": ("choose_format",),
    "llmc.runtime.engines.base": ("Engine", "Port"),
    "llmc.bundle.manifest": ("GraphFile", "TargetEntry"),
    "llmc.targets.base": ("Build", "Checking", "Job", "Target", "graph_name", "stage_entry"),
}
_HOMES |= {name: home for home, names in _EXTENSION_API.items() for name in names}

__all__ = ["Error", "InputError", "QualityError", "UnsupportedError", "__version__"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'llmc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
