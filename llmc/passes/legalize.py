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
    # A decomposition may read nodes upstream of its inputs. Those are already legalized, and must not be copied.
    done: set[Node] = set()

    def legal_form(node: Node, inside: tuple[str, ...]) -> Node | None:
        """Returns the node in ops that the target has, or None.

        `inside` lists the ops being decomposed. It stops the recursion when two ops decompose into each other.
        """
        # Keep `to_int`: the decompositions of its readers bypass it, so it drops out on a target without integers.
        if capabilities.takes(node) or node.op == "to_int":
            return node
        # A node with an activation range is not decomposed, because its parts would have no ranges.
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
