"""Records experts that a model's code runs on every token, with zeros for the inputs of those that were not chosen.

Those products are zero, so only the chosen experts' are recorded.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from llmc.compiler.interpreter import Batch
from llmc.compiler.ir import Node
from llmc.compiler.trace import routing
from llmc.compiler.trace.experts import stacked_matrices
from llmc.compiler.trace.symbols import Recorder, Symbol


def chosen_product(recorder: Recorder, x: Symbol, stack: Symbol) -> Tensor | None:
    """Returns `x @ stack` for `x` [experts, tokens, inputs], or None unless `x` is known to be masked by a router."""
    experts = len(stack)
    if x.ndim != 3 or stack.ndim != 3 or x.activation.axis != 1 or len(x) != experts:
        return None
    found = _elsewhere(recorder, recorder.shaped(x, [0, 2]), experts)
    if found is None or found[1] != 0:
        return None
    chosen = recorder.reshaped(found[0], (found[0].size,))
    picks = routing.one_hot(recorder.symbol(chosen, (recorder.tokens, chosen.size), 0), experts)
    rows: Any = picks @ x.transpose(0, 1)
    weights = {"weight": stacked_matrices(recorder, stack, transposed=True)}
    node = recorder.node("expert_linear", recorder.shaped(rows, [1, 2]), chosen, weights=weights, experts=experts)
    result: Any = (picks.mT @ recorder.symbol(node, (recorder.tokens, *node.shape), 0)).transpose(0, 1)
    recorder.scattered[recorder.shaped(result, [0, 2])] = chosen, 0.0
    return result


def _elsewhere(recorder: Recorder, node: Node, experts: int) -> tuple[Node, float] | None:
    """Returns the chosen experts and the one number that fills the others' rows, if the node is known to have one."""
    if node in recorder.scattered and node.shape[0] == experts:
        return recorder.scattered[node]
    if node.shape[0] != experts:
        return None
    if node.op == "reshape" and node.size == experts and len(node.shape) > 1:
        return _elsewhere(recorder, recorder.reshaped(node, (experts,)), experts)
    if node.op == "mul":
        operands = (_elsewhere(recorder, item, experts) for item in node.inputs)
        return next((found for found in operands if found and found[1] == 0), None)
    keeps_rows = node.op == "reshape" or (node.op == "slice" and node.attrs["axis"] > 0)
    unary = node.traits.elementwise and len(node.inputs) == 1
    if not (keeps_rows or unary) or node.inputs[0].shape[0] != experts:
        return None
    if (found := _elsewhere(recorder, node.inputs[0], experts)) is None or keeps_rows:
        return found
    return found[0], float(node.traits.evaluate(Batch([1]), node, torch.tensor(found[1])))
