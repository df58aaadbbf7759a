"""The IR: a straight-line graph of per-token values, in which only an op that declares state mixes tokens."""

from llmc.compiler.ir import ops
from llmc.compiler.ir.graph import Graph
from llmc.compiler.ir.node import OPS, ActivationRange, GraphError, Node, Op, StateSpec, define
from llmc.compiler.ir.printer import format_graph, format_program
from llmc.compiler.ir.program import Program, Stage
from llmc.compiler.ir.signature import Step
from llmc.compiler.ir.verifier import verify_program

__all__ = [
    "OPS",
    "ActivationRange",
    "Graph",
    "GraphError",
    "Node",
    "Op",
    "Program",
    "Stage",
    "StateSpec",
    "Step",
    "define",
    "format_graph",
    "format_program",
    "ops",
    "verify_program",
]
