"""llmc, an ahead-of-time compiler for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from llmc.errors import Error, InputError, QualityError, UnsupportedError
from llmc.version import __version__

if TYPE_CHECKING:
    from llmc.bundle.manifest import GraphFile as GraphFile, TargetEntry as TargetEntry
    from llmc.bundle.ports import Interface as Interface, PortEntry as PortEntry
    from llmc.bundle.state import State as State
    from llmc.compiler.calibration import Calibration as Calibration, ChannelStatistics as ChannelStatistics
    from llmc.compiler.capabilities import Capabilities as Capabilities
    from llmc.compiler.interpreter import run_graph as run_graph, run_outputs as run_outputs, run_program as run_program
    from llmc.compiler.ir import (
        Graph as Graph,
        GraphError as GraphError,
        Node as Node,
        Program as Program,
        Stage as Stage,
        format_graph as format_graph,
        format_program as format_program,
    )
    from llmc.compiler.pipeline import Context as Context, Pass as Pass
    from llmc.compiler.structure import (
        chain as chain,
        position_switch as position_switch,
        split_sections as split_sections,
    )
    from llmc.compiler.weights import (
        ArrayWeight as ArrayWeight,
        ComputedWeight as ComputedWeight,
        Grid as Grid,
        HalfWeight as HalfWeight,
        MappedWeight as MappedWeight,
        QuantizedArray as QuantizedArray,
        QuantizedTile as QuantizedTile,
        QuantizedWeight as QuantizedWeight,
        RoundedWeight as RoundedWeight,
        TransposedWeight as TransposedWeight,
        Weight as Weight,
        concat_rows as concat_rows,
        origin as origin,
        slice_rows as slice_rows,
    )
    from llmc.exporter.api import export as export
    from llmc.exporter.packing import pack as pack
    from llmc.exporter.planning.plan import Plan as Plan
    from llmc.inputs.precision import Precision as Precision
    from llmc.inputs.target_options import Method as Method, Option as Option
    from llmc.passes.quantize.formats import choose_format as choose_format
    from llmc.runtime.bundle import Bundle as Bundle, load as load
    from llmc.runtime.engines.base import Engine as Engine, Port as Port
    from llmc.runtime.generation import Generation as Generation
    from llmc.runtime.session import Session as Session
    from llmc.runtime.text.pieces import Piece as Piece
    from llmc.shapes import Shape as Shape
    from llmc.targets.base import (
        Build as Build,
        Checking as Checking,
        Job as Job,
        Target as Target,
        graph_name as graph_name,
        stage_entry as stage_entry,
    )
    from llmc.targets.interface import StateLayout as StateLayout, stage_interfaces as stage_interfaces
    from llmc.verification.api import verify as verify

# Imported on first use, so that the runtime works where torch is not installed.
_HOMES = {
    "Bundle": "llmc.runtime.bundle",
    "Session": "llmc.runtime.session",
    "load": "llmc.runtime.bundle",
    "Generation": "llmc.runtime.generation",
    "Piece": "llmc.runtime.text.pieces",
    "Plan": "llmc.exporter.planning.plan",
    "Shape": "llmc.shapes",
    "export": "llmc.exporter.api",
    "pack": "llmc.exporter.packing",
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
    "llmc.bundle.ports": ("Interface", "PortEntry"),
    "llmc.bundle.state": ("State",),
    "llmc.targets.interface": ("StateLayout", "stage_interfaces"),
    "llmc.targets.base": ("Build", "Checking", "Job", "Target", "graph_name", "stage_entry"),
}
_HOMES |= {name: home for home, names in _EXTENSION_API.items() for name in names}

__all__ = ["Error", "InputError", "QualityError", "UnsupportedError", "__version__"]
__all__ += list(_HOMES)


if not TYPE_CHECKING:  # a type checker would take any misspelled name for valid

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'llmc' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
