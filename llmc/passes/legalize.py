"""Rewrites the ops that a target lacks in terms of those that it has."""

from __future__ import annotations

from dataclasses import dataclass

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Node, Program, nodes_needed
from llmc.compiler.pipeline import Context, Pass


@dataclass(frozen=True)
class Legalize(Pass):
    """Decomposes each op that the target lacks into simpler ones, until the target has them all.

    softmax(x)  ->  e = exp(x - max(x)); e / sum(e)

    A node stays as it is if that cannot be done, so that the refusal names the model's own op.
    """

    def run(self, program: Program, context: Context) -> Program:
        return legalize(program, context.capabilities)


def legalize(program: Program, capabilities: Capabilities) -> Program:
    # A decomposition may reach past its node's inputs. What it finds there is done with, and must not be copied.
    done: set[Node] = set()

    def legal_form(node: Node, inside: tuple[str, ...]) -> Node | None:
        """`inside` names the ops whose decompositions led here: two ops may each be written in terms of the other."""
        # The decompositions of its readers skip a `to_int`, so a target without integers is left with none.
        if capabilities.takes(node) or node.op == "to_int":
            return node
        # The parts of a node that is already measured would have no ranges.
        if node.op in inside or node.range or (result := node.decomposed()) is None:
            return None
        rebuilt: dict[Node, Node] = {}
        for part in nodes_needed([result], done):
            inputs = tuple(rebuilt.get(item, item) for item in part.inputs)
            legal = legal_form(part.replace(inputs=inputs), (*inside, node.op))
            if legal is None:
                return None
            rebuilt[part] = legal
            done.add(legal)
        return rebuilt.get(result, result)

    def rule(node: Node) -> Node:
        node = legal_form(node, ()) or node
        done.add(node)
        return node

    return program.rewrite(rule)
