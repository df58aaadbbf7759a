"""Checks the rules that span several nodes or stages. A node checks its own signature and shape when it is made."""

from llmc.compiler.ir.aliases import state_identities
from llmc.compiler.ir.graph import Graph
from llmc.compiler.ir.node import GraphError, Node
from llmc.compiler.ir.printer import format_node
from llmc.compiler.ir.program import Program, Stage
from llmc.compiler.weights import QuantizedWeight


def verify_program(program: Program) -> None:
    if not isinstance(program, Program):
        raise GraphError(f"expected a Program, not {type(program).__name__}")
    flowing: tuple[int, ...] = ()
    named: dict[str, Node] = {}
    for stage in program.stages:
        graph = stage.graph
        for node in graph:
            if problem := _problem(node):
                raise _error(graph, node, problem)
        if graph.input.shape != flowing:
            raise _error(graph, graph.input, f"stage {stage.name} is fed {list(flowing) or 'token ids'}")
        if graph.input.shape and graph.input.dtype != "float":
            raise _error(graph, graph.input, f"stage {stage.name} is fed floats")
        if len(graph.output.shape) != 1 or graph.output.dtype != "float":
            raise _error(graph, graph.output, f"stage {stage.name} must end in one vector a token, of floats")
        _check_further_values(stage, named)
        if stage.role != "head":
            flowing = graph.output.shape
    switches = {node.attrs.get("switch", 0) for node in program.find() if node.traits.position_tables}
    if len(switches) > 1:
        raise GraphError(
            f"position tables switch at different lengths, {sorted(switches)}. Give every position and rope node the "
            "`switch` that `position_switch(program)` returns, and rows for both sides of it"
        )
    _check_slots(program)
    _check_update_names(program)


def _check_update_names(program: Program) -> None:
    named: dict[str, object] = {}
    for update in (update for node in program.find() for update in node.updates):
        if named.setdefault(update.name, update.factors) != update.factors:
            raise GraphError(f"two updates are named {update.name}, and their adapters' factors differ")


def _check_slots(program: Program) -> None:
    keepers = [node for node in program.find() if node.states and node.attrs.get("slot") is not None]
    slots = {node.attrs["slot"] for node in keepers}
    if len(slots) < len(keepers):
        identities = state_identities(stage.graph for stage in program.stages)
        if len({(node.attrs["slot"], identities[node]) for node in keepers}) > len(slots):
            raise GraphError("two nodes share a cache slot, and their keys, values or windows differ")


def _check_further_values(stage: Stage, named: dict[str, Node]) -> None:
    """Checks that each further input or output name means one value in the whole program.

    `named` holds the names from earlier stages, and this stage's are added to it.
    """
    graph = stage.graph
    for name, node in (*graph.further_inputs.items(), *graph.further_outputs.items()):
        if stage.role == "head":
            raise _error(graph, node, f"a head has only its main input and output, and {stage.name} has {name}")
    for name, node in graph.further_inputs.items():
        first = named.setdefault(name, node)
        if (node.shape, node.dtype) != (first.shape, first.dtype):
            raise _error(graph, node, f"{name} is {first.dtype}{list(first.shape)} in an earlier stage")
    for name, node in graph.further_outputs.items():
        if name in named:
            raise _error(graph, node, f"the output {name} has the name of an input, or of an earlier stage's output")
        if node.op == "constant" or not node.shape:
            raise _error(graph, node, f"the output {name} may be neither a constant nor the token ids")
        named[name] = node


def _problem(node: Node) -> str | None:
    if not node.traits.lookup_tables and any(item.shape == () for item in node.inputs):
        return "only an embedding may read the token ids"
    constants = sum(item.op == "constant" for item in node.inputs)
    if constants and (constants == len(node.inputs) or not node.traits.elementwise):
        return "a constant may only be one operand of a binary op"
    for role, weight in node.weights.items():
        if isinstance(weight, QuantizedWeight) and role not in node.matrices:
            return "only the matrices of ops such as linear and embedding may be quantized"
    return None


def _error(graph: Graph, node: Node, problem: str) -> GraphError:
    names = {item: f"%{number}" for number, item in enumerate(graph)}
    return GraphError(f"{problem}:\n  {format_node(node, names)}")
