"""The IR: a straight-line graph of per-token values, in which only an op that declares state mixes tokens."""

from llmc.compiler.ir import ops
from llmc.compiler.ir.building import Builder
from llmc.compiler.ir.graph import Graph
from llmc.compiler.ir.node import OPS, ActivationRange, GraphError, Node, Op, Rotation, StateSpec, define, nodes_needed
from llmc.compiler.ir.ops.sources import MAIN
from llmc.compiler.ir.printer import format_graph, format_program
from llmc.compiler.ir.program import Program, Stage
from llmc.compiler.ir.signature import Step
from llmc.compiler.ir.updates import Update
from llmc.compiler.ir.verifier import verify_program

__all__ = [
    "MAIN",
    "OPS",
    "ActivationRange",
    "Builder",
    "Graph",
    "GraphError",
    "Node",
    "Op",
    "Program",
    "Rotation",
    "Stage",
    "StateSpec",
    "Step",
    "Update",
    "define",
    "format_graph",
    "format_program",
    "nodes_needed",
    "ops",
    "verify_program",
]
