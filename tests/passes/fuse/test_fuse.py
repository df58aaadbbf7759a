"""Code put into a Llama's MLP, before and after fusion."""

import math

import pytest
import torch
from transformers.models.llama import modeling_llama

from llmc.compiler.pipeline import Context, run_passes
from llmc.passes.fuse import Fuse
from tests.support.models import tiny_model
from tests.support.tracing import assert_interpreted_as_transformers, traced


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("fused"), num_hidden_layers=1)


@pytest.fixture
def fused(llama, monkeypatch):
    """Gives the MLP's nodes after fusion, which must not have moved the logits."""

    def nodes(program):
        return [node for node in program.find(module="mlp") if node.op not in ("reshape", "constant")]

    def fuse(function):
        monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, x: function(x * 2))
        before = traced(llama).program
        after = run_passes(before, [Fuse()], Context())
        assert_interpreted_as_transformers(llama, after)
        assert len(nodes(before)) > 2
        return nodes(after)[1:]

    return fuse


WEIGHT, BIAS = torch.linspace(0.5, 2, 64), torch.linspace(-1, 1, 64)


def mean(x):
    return x.mean(-1, keepdim=True)


def layer_norm(x):
    centered = x - mean(x)
    return centered / (mean(centered**2) + 0.1).sqrt()


@pytest.mark.parametrize(
    ("function", "op", "weights"),
    [
        (lambda x: WEIGHT * (x * torch.rsqrt(mean(x.pow(2)) + 0.1)), "rms_norm", ["weight"]),
        (lambda x: x / torch.sqrt(0.1 + mean(x * x)), "rms_norm", []),
        (lambda x: x * (mean(x.square()) + 0.1) ** -0.5 * (1 + WEIGHT), "rms_norm", ["weight"]),
        (lambda x: layer_norm(x) * WEIGHT + BIAS, "layer_norm", ["weight", "bias"]),
    ],
)
def test_a_norm_becomes_one_node(fused, function, op, weights):
    (node,) = fused(function)
    assert (node.op, list(node.weights), node.attrs["eps"]) == (op, weights, pytest.approx(0.1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / (mean(x**2).sqrt() + 0.1),
        lambda x: x * torch.rsqrt(mean(x**4) + 0.1),
        lambda x: x.tanh() * torch.rsqrt(mean(x**2) + 0.1),
        lambda x: ((y := x.view(1, -1, 8, 8)) * torch.rsqrt((y**2).mean(-2, keepdim=True) + 0.1)).flatten(2),
        lambda x: ((y := x.view(1, -1, 8, 8)) * torch.rsqrt((y**2).mean(-1)[..., None, :] + 0.1)).flatten(2),
    ],
    ids=["epsilon outside", "fourth power", "another numerator", "another axis", "factors across"],
)
def test_what_is_nearly_a_norm_stays(fused, function):
    ops = [node.op for node in fused(function)]
    assert "mean" in ops and "rms_norm" not in ops


def test_a_weight_after_a_bias_stays_outside_the_norm(fused):
    assert [node.op for node in fused(lambda x: (layer_norm(x) + BIAS) * WEIGHT)] == ["layer_norm", "mul"]


def rotary(turn, pairs=8, sign=1):
    def function(x):
        heads = x.view(1, -1, 4, 16)
        angles = torch.arange(x.shape[1])[:, None, None] * 0.7 ** torch.arange(pairs)
        turned = turn(heads[..., : 2 * pairs], angles.cos(), angles.sin(), sign)
        return torch.cat([turned, heads[..., 2 * pairs :]], -1).relu().flatten(2)

    return function


def halves(x, cos, sin, sign):
    a, b = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-b if sign > 0 else b, a], -1) * torch.cat([sin, sin], -1)


def neighbours(x, cos, sin, sign):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * (sign * sin), b * cos + a * sin], -1).flatten(-2)


@pytest.mark.parametrize("pairs", [8, 3])
@pytest.mark.parametrize("turn", [halves, neighbours])
def test_a_rotation_becomes_one_node(fused, turn, pairs):
    node, _relu = fused(rotary(turn, pairs))
    assert (node.op, node.attrs["interleaved"], node.weights["cos"].shape) == ("rope", turn is neighbours, (32, pairs))


@pytest.mark.parametrize("turn", [halves, neighbours])
def test_a_rotation_with_a_wrong_sign_stays(fused, turn):
    assert "rope" not in [node.op for node in fused(rotary(turn, sign=-1))]


def tanh_form(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (tanh_form, ["gelu_tanh"]),
        (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), ["gelu_tanh"]),
        (lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), ["gelu"]),
        (lambda x: x * x.sigmoid(), ["silu"]),
        (lambda x: x.relu().square(), ["relu", "mul"]),
    ],
)
def test_an_activation_becomes_its_op(fused, function, ops):
    assert [node.op for node in fused(function)] == ops


@pytest.mark.parametrize(
    "function",
    [lambda x: tanh_form(x, 0.0447), lambda x: x * (1.702 * x).sigmoid(), lambda x: x.clamp(max=50) * x.sigmoid()],
    ids=["another constant", "quick gelu", "a clamp far out"],
)
def test_what_is_nearly_an_activation_stays(fused, function):
    assert not {node.op for node in fused(function)} & {"gelu", "gelu_tanh", "silu"}
