"""The IR as text."""

from llmc.compiler.ir.graph import Graph
from llmc.compiler.ir.node import Node
from llmc.compiler.ir.ops.sources import MAIN
from llmc.compiler.ir.program import Program


def format_node(node: Node, names: dict[Node, str]) -> str:
    arguments = [names[item] for item in node.inputs]
    arguments += [f"{role}={weight}" for role, weight in node.weights.items()]
    for name, value in node.attrs.items():
        implied = name in ("shape", "dtype") or (name, value) == ("name", MAIN)
        if not implied and (value or name in ("axis", "start", "slot")) and value is not None:
            arguments.append(f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}")
    arguments += [f"update[{update.start}:{update.stop}]={'|'.join(update.factors)}" for update in node.updates]
    dtype = "int" if node.dtype == "int" and node.shape else ""
    line = f"{names[node]} = {node.op}({', '.join(arguments)}) : {dtype}{list(node.shape)}"
    if node.range:
        line += f" in {node.range.low:.4g}..{node.range.high:.4g}"
    return f"{line}  # {node.module}" if node.module else line


def format_graph(graph: Graph) -> str:
    names = {node: f"%{number}" for number, node in enumerate(graph)}
    lines = [format_node(node, names) for node in graph]
    if graph.further_outputs:
        lines.append(f"return {', '.join(f'{name}={names[node]}' for name, node in graph.outputs.items())}")
    return "\n".join(lines)


def format_program(program: Program) -> str:
    blocks = []
    for stage in program.stages:
        shapes = "".join(f" {shape}" if shape.cache else f" {shape.tokens}t" for shape in stage.shapes)
        body = format_graph(stage.graph).replace("\n", "\n  ")
        blocks.append(f"stage {stage.name}{shapes}:\n  {body}\n")
    return "\n".join(blocks)
