"""The shared op suite: every op, on every target's real engine, against the interpreter.

Each target's own tests cover its weight formats and the variants of attention.
"""

from dataclasses import replace

import pytest
import torch

from llmc.compiler.capabilities import BASE_OPS
from llmc.compiler.ir import OPS, Graph
from llmc.compiler.weights import ArrayWeight
from llmc.errors import UnsupportedError
from tests.support.op_suite import POSITIONS, SETUPS, WIDTH, attention, embedded, failures, op, random, weight

SIGNED = ("neg", "abs", "exp", "erf", "tanh", "sigmoid", "softplus", "relu", "silu", "gelu", "gelu_tanh")
DECOMPOSABLE = {"rsqrt", "softplus", "silu", "gelu", "gelu_tanh", "rms_norm", "layer_norm", "rope"}
ONE_BY_DEFAULT = [SETUPS[0], *(pytest.param(setup, marks=pytest.mark.full) for setup in SETUPS[1:])]


def arithmetic(x):
    positive, heads = op("add", op("abs", x), 0.5), op.reshape(x, 3, 16)
    return {
        **{name: op(name, x) for name in SIGNED},
        **{name: op(name, positive) for name in ("log", "sqrt", "rsqrt")},
        **{name: op(name, x, positive) for name in ("add", "sub", "mul", "div")},
        **{name: op(name, x, random(WIDTH)) for name in ("maximum", "minimum")},
        "pow": op("pow", x, 3.0),
        "silu of wide values": op("silu", op("mul", x, torch.tensor([1000.0] + [1.0] * (WIDTH - 1)))),
        "swiglu": op("swiglu", heads, alpha=1.7, beta=1.0, limit=2.0),
        "a constant that broadcasts": op("sub", random(3, 1), heads),
    }


def layers(x):
    heads, angles = op.reshape(x, 3, 16), torch.arange(POSITIONS)[:, None] * random(8).abs()
    norm = {"weight": weight(16), "bias": weight(16, seed=1)}

    def rope(pairs, **attrs):
        tables = {"cos": ArrayWeight(angles[:, :pairs].cos()), "sin": ArrayWeight(angles[:, :pairs].sin())}
        return op("rope", heads, weights=tables, **attrs)

    return {
        "position": op("add", heads, op("position", weights={"weight": weight(POSITIONS, 3, 16)})),
        "linear on each head": op("linear", heads, weights={"weight": weight(5, 16), "bias": weight(5)}),
        "rms_norm": op("rms_norm", x, weights={"weight": weight(WIDTH)}, eps=0.1),
        "rms_norm of heads": op("rms_norm", heads, weights={"weight": norm["weight"]}, eps=1e-6),
        "rms_norm without gain": op("rms_norm", x, eps=1e-6),
        "layer_norm of heads": op("layer_norm", heads, weights=norm, eps=0.1),
        "layer_norm without weights": op("layer_norm", x, eps=1e-5),
        "rope": rope(8),
        "partial rope": rope(3),
        "interleaved rope": rope(8, interleaved=True),
        "partial interleaved rope": rope(5, interleaved=True),
        "transpose": op("transpose", op.reshape(x, 2, 3, 8), order=(2, 0, 1)),
        "slice and concat": op("concat", op.slice(heads, 1, 5, 16), op.slice(op("tanh", heads), 1, 0, 5), axis=1),
        "mean": op("sub", heads, op("mean", heads, axis=0)),
    }


def routing(x):
    groups, odd = op.reshape(x, 3, 16), op.slice(x, 0, 0, 13)
    best, best_in_groups = op("top_k", x, k=4), op("top_k", groups, k=2)
    shares = op("gather", op("softmax", x), best)
    moved = op("concat", op.reshape(op("transpose", best_in_groups, order=(1, 0)), 6), op.slice(best, 0, 1, 3), axis=0)
    return {
        "sum": op("sum", groups, axis=1),
        "sum of a leading axis": op("sum", groups, axis=0),
        "max": op("max", odd, axis=0),
        "max of a leading axis": op("max", groups, axis=0),
        "softmax": op("softmax", x),
        "softmax of groups": op("softmax", groups),
        "top_k": best,
        "top_k of groups": best_in_groups,
        "top_k of everything": op("top_k", odd, k=13),
        "gather in groups": op("gather", groups, best_in_groups),
        "indices that were moved": op("gather", op("neg", x), moved),
        "permute": op("permute", x, weights={"weight": ArrayWeight(torch.arange(WIDTH) * 7 % WIDTH)}),
        "a router's weights": op("div", shares, op("sum", shares, axis=0)),
        "negative integers": op("to_int", op("sub", op("to_float", best), 20.0)),
        "computed indices": op("gather", x, op("to_int", op("sub", WIDTH - 1.0, op("to_float", best)))),
    }


def per_token(x):
    return arithmetic(x) | layers(x) | routing(x)


def experts(x):
    chosen, shares = op("top_k", op.slice(x, 0, 0, 5), k=2), op.slice(x, 0, 5, 7)
    twice = op("concat", op.slice(chosen, 0, 0, 1), chosen, axis=0)

    def product(name, source, *rest, outputs=6):
        weights = {"weight": weight(5 * outputs, source.shape[-1]), "bias": weight(5 * outputs)}
        return op(name, source, *rest, weights=weights, experts=5)

    each = product("expert_linear", x, chosen)
    return {
        "expert_linear": each,
        "expert_linear of a row for each": product("expert_linear", each, chosen, outputs=4),
        "an expert chosen twice": product("expert_linear", x, twice),
        "expert_sum": product("expert_sum", each, chosen, shares),
    }


def recurrences(x):
    query, key = (op("mul", op.reshape(op.slice(x, 0, start, start + 8), 2, 4), 0.2) for start in (0, 8))
    value, rate = op.reshape(x, 4, 12), op("sigmoid", op.reshape(op.slice(x, 0, 20, 24), 4, 1))
    decay = op("mul", rate, -0.2)
    return {
        "causal_conv": op("causal_conv", x, weights={"weight": weight(WIDTH, 4), "bias": weight(WIDTH)}),
        "causal_conv without bias": op("silu", op("causal_conv", x, weights={"weight": weight(WIDTH, 2)})),
        "linear_attention": op("linear_attention", query, key, value, decay),
        "the delta rule": op("linear_attention", query, key, value, decay, rate),
    }


def mixed_layers(x):
    return experts(x) | recurrences(x)


def test_every_op_has_a_case():
    x = embedded()
    assert {
        node.op for result in [*(per_token(x) | mixed_layers(x)).values(), attention(x)] for node in Graph(result)
    } == set(OPS)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_every_op_matches_the_interpreter(setup, tmp_path):
    assert failures(tmp_path, setup, per_token) == {}


@pytest.mark.parametrize("setup", SETUPS[:4], ids=str)
def test_experts_and_recurrences_match_the_interpreter(setup, tmp_path):
    assert failures(tmp_path, setup, mixed_layers) == {}


@pytest.mark.parametrize("setup", ONE_BY_DEFAULT, ids=str)
def test_a_target_with_only_the_base_ops_runs_the_later_ones(setup, tmp_path):
    assert failures(tmp_path, setup, routing, without=OPS.keys() - BASE_OPS) == {}


@pytest.mark.parametrize("setup", ONE_BY_DEFAULT[:3], ids=str)
def test_the_base_ops_decompose_too(setup, tmp_path):
    assert failures(tmp_path, setup, lambda x: arithmetic(x) | layers(x), without=DECOMPOSABLE) == {}


@pytest.mark.parametrize(("setup", "name"), [(s, name) for s in SETUPS for name in sorted(s.lacks)], ids=str)
def test_an_op_that_cannot_be_lowered_is_refused_by_its_own_name(setup, name, tmp_path):
    with pytest.raises(UnsupportedError, match=f"{setup.target}: it has no op {name} "):
        failures(tmp_path, replace(setup, lacks=frozenset()), lambda x: {name: arithmetic(x)[name]})
