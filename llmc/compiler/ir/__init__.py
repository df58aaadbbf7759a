"""The IR: a straight-line graph of per-token values, in which only `attention` looks across tokens."""

from llmc.compiler.ir.graph import Graph
from llmc.compiler.ir.node import ActivationRange, GraphError, Node
from llmc.compiler.ir.ops import OPS, Step
from llmc.compiler.ir.printer import format_graph, format_program
from llmc.compiler.ir.program import Program, Stage
from llmc.compiler.ir.verifier import verify_program

__all__ = [
    "OPS",
    "ActivationRange",
    "Graph",
    "GraphError",
    "Node",
    "Program",
    "Stage",
    "Step",
    "format_graph",
    "format_program",
    "verify_program",
]
