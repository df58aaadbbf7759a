"""Records a mixture's experts, where transformers hands them the tokens, the chosen experts and the routing weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from llmc.compiler.ir import Node
from llmc.compiler.trace.symbols import Activation, Recorder, Symbol, means
from llmc.compiler.weights import ComputedWeight, ExpertwiseWeight, Weight

_IMPLEMENTATION = "llmc"


def capture_experts(model: nn.Module) -> None:
    """Makes each of the model's experts modules call `_experts`, through transformers' registry of implementations."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS[_IMPLEMENTATION] = _experts
    for module in model.modules():
        if hasattr(module, "_apply_gate") and hasattr(module, "config"):
            module.config._experts_implementation_internal = _IMPLEMENTATION  # type: ignore[union-attr]


def _experts(module: Any, hidden_states: Symbol, top_k_index: Symbol, top_k_weights: Symbol) -> Tensor:
    x, recorder = hidden_states, hidden_states.recorder
    given = (x, top_k_index, top_k_weights)
    if not all(means(item, Activation) and item.ndim == 2 and item.activation.axis == 0 for item in given):
        raise recorder.refusal("chooses its experts by something other than each token's own activations")
    chosen, routing = (recorder.shaped(item, [1]) for item in given[1:])

    def product(op: str, name: str, rows: Node, *more: Node) -> Symbol:
        stack = getattr(module, name)
        weights = {"weight": stacked_matrices(recorder, stack, module.is_transposed)}
        if module.has_bias:
            weights["bias"] = _biases(recorder, getattr(module, f"{name}_bias"))
        path, layer = recorder.scopes[-1]
        recorder.scopes.append((f"{path}.{name}", layer))
        node = recorder.node(op, rows, chosen, *more, weights=weights, experts=len(stack))
        recorder.scopes.pop()
        return recorder.symbol(node, (recorder.tokens, *node.shape), 0)

    # The activation is the module's own code, traced on [tokens, k, size].
    if module.has_gate:
        inner = module._apply_gate(product("expert_linear", "gate_up_proj", recorder.shaped(x, [1])))
    else:
        inner = module.act_fn(product("expert_linear", "up_proj", recorder.shaped(x, [1])))
    if not module.has_post_expert_norm:
        return product("expert_sum", "down_proj", recorder.shaped(inner, [1, 2]), routing)
    each = product("expert_linear", "down_proj", recorder.shaped(inner, [1, 2]))
    return (module._apply_post_expert_norm(each, top_k_index) * top_k_weights.unsqueeze(-1)).sum(1)


def stacked_matrices(recorder: Recorder, stack: Symbol, transposed: bool) -> Weight:
    stack.check_usable()
    return recorder.derive(_flattened, recorder.weight(stack, tuple(stack.shape)), transposed)


def _flattened(stack: Weight, transposed: bool) -> Weight:
    """Returns [experts, outputs, inputs], or its transpose, as [experts * outputs, inputs]."""
    experts, *matrix = stack.shape
    outputs, inputs = matrix[::-1] if transposed else matrix
    return ExpertwiseWeight(_transposed if transposed else torch.detach, stack, experts, (experts * outputs, inputs))


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.mT


def _biases(recorder: Recorder, biases: Symbol) -> Weight:
    biases.check_usable()
    return recorder.derive(_flat_biases, recorder.weight(biases, tuple(biases.shape)))


def _flat_biases(biases: Weight) -> Weight:
    return ComputedWeight(torch.flatten, biases, shape=(biases.size,))
