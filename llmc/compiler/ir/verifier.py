"""Checks what no single node can. A node checks its own signature and shape when it is made."""

from llmc.compiler.ir.graph import Graph
from llmc.compiler.ir.node import GraphError, Node
from llmc.compiler.ir.printer import format_node
from llmc.compiler.ir.program import Program
from llmc.compiler.weights import QuantizedWeight


def verify_program(program: Program) -> None:
    if not isinstance(program, Program):
        raise GraphError(f"expected a Program, not {type(program).__name__}")
    flowing: tuple[int, ...] = ()
    for stage in program.stages:
        graph = stage.graph
        for node in graph:
            if problem := _problem(node):
                raise _error(graph, node, problem)
        if graph.input.shape != flowing:
            raise _error(graph, graph.input, f"stage {stage.name} is fed {list(flowing) or 'token ids'}")
        if len(graph.output.shape) != 1:
            raise _error(graph, graph.output, f"stage {stage.name} must end in one vector a token")
        if stage.role != "head":
            flowing = graph.output.shape
    slots = [node.attrs["slot"] for node in program.find("attention") if node.attrs["slot"] is not None]
    if len(slots) != len(set(slots)):
        raise GraphError("two attention nodes share a cache slot")
    switches = {node.attrs.get("switch", 0) for node in program.find() if node.traits.position_tables}
    if len(switches) > 1:
        raise GraphError(
            f"position tables switch at different lengths, {sorted(switches)}. Give every position and rope node the "
            "`switch` that `position_switch(program)` returns, and rows for both sides of it"
        )


def _problem(node: Node) -> str | None:
    if node.op != "embedding" and any(item.shape == () for item in node.inputs):
        return "only an embedding may read the token ids"
    constants = sum(item.op == "constant" for item in node.inputs)
    if constants and (constants == len(node.inputs) or not node.traits.elementwise):
        return "a constant may only be one operand of a binary op"
    for role, weight in node.weights.items():
        if isinstance(weight, QuantizedWeight) and (role != "weight" or node.op not in ("linear", "embedding")):
            return "only the matrices of linear and embedding nodes may be quantized"
    return None


def _error(graph: Graph, node: Node, problem: str) -> GraphError:
    names = {item: f"%{number}" for number, item in enumerate(graph)}
    return GraphError(f"{problem}:\n  {format_node(node, names)}")
