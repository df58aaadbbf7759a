import importlib

import pytest
import torch
from torch.nn import functional

from llmc.compiler.interpreter import Batch, run_graph
from llmc.compiler.ir import Graph
from llmc.compiler.ir.ops.linear_attention import scan
from llmc.errors import UnsupportedError
from tests.support.families import HYBRIDS, family_model
from tests.support.programs import random_ids
from tests.support.tracing import assert_interpreted_as_transformers, traced


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_matches_transformers_over_several_blocks(tmp_path, family):
    folder = family_model(tmp_path, family)
    assert_interpreted_as_transformers(folder, traced(folder, 150).program, random_ids(150))


@pytest.mark.parametrize("family", ["qwen3_5", "granite4", "mamba"])
def test_the_tiny_models_recurrent_states_last(tmp_path, family):
    """If they did not, a state that is dropped between steps would pass the other tests."""
    graph = Graph(traced(family_model(tmp_path, family)).program.find("linear_attention")[0])
    ids = torch.tensor(random_ids(30))
    whole, recent = run_graph(graph, ids)[-1], run_graph(graph, ids[-10:])[-1]
    assert (whole - recent).norm() > 0.1 * whole.norm()


def test_packed_sequences_share_no_state(tmp_path):
    graph, ids = traced(family_model(tmp_path, "qwen3_5")).program.graph, torch.tensor(random_ids(20))
    torch.testing.assert_close(run_graph(graph, ids, Batch([12, 8]))[12:], run_graph(graph, ids[12:]))


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("decays", [1, 8])
def test_the_block_form_is_the_recurrence(delta, decays):
    generator = torch.Generator().manual_seed(0)
    q, k, v, g, beta = (
        torch.rand(140, *shape, generator=generator) for shape in [(2, 8)] * 2 + [(4, 3), (4, decays), (4, 1)]
    )
    k, g, state, expected = functional.normalize(k, dim=-1), -g.pow(8) * 20, torch.zeros(4, 8, 3), []
    for token in range(len(q)):
        query, key = (x[token].repeat_interleave(2, 0)[..., None] for x in (q, k))
        state = state * g[token].exp()[..., None]
        update = beta[token] * (v[token] - (state * key).sum(1)) if delta else v[token]
        state = state + key * update[:, None]
        expected.append((state * query).sum(1))
    torch.testing.assert_close(scan(q, k, v, g, beta if delta else None), torch.stack(expected))


def test_a_kernel_that_only_has_the_usual_name_is_refused(tmp_path, monkeypatch):
    folder, module = (
        family_model(tmp_path, "qwen3_5"),
        importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5"),
    )
    usual = module.torch_chunk_gated_delta_rule

    def with_half_the_rate(*args, beta, **kwargs):
        return usual(*args, beta=beta / 2, **kwargs)

    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", with_half_the_rate)
    with pytest.raises(UnsupportedError, match="something other than the usual recurrence"):
        traced(folder)


@pytest.mark.parametrize(
    "convolve",
    [
        lambda x, weight: functional.conv1d(x, weight[:, None], padding=1, groups=len(weight)),
        lambda x, weight: functional.conv1d(x, weight[:, None], padding=2, groups=len(weight))[..., 2:],
        lambda x, weight: functional.conv1d(functional.pad(x, (2, 0), value=1), weight[:, None], groups=len(weight)),
    ],
    ids=["centred", "looks ahead", "padded with ones"],
)
def test_a_convolution_that_is_not_causal_from_zeros_is_refused(tmp_path, monkeypatch, convolve):
    folder = family_model(tmp_path, "lfm2")
    monkeypatch.setattr(
        "transformers.models.lfm2.modeling_lfm2.causal_conv1d_fn", lambda x, w, *_, **__: convolve(x, w)
    )
    with pytest.raises(UnsupportedError, match="convolution"):
        traced(folder)


def test_a_padded_and_dilated_convolution(tmp_path, monkeypatch):
    def dilated(x, weight, *_, **__):
        return functional.conv1d(functional.pad(x, (4, 0)), weight[:, None], dilation=2, groups=len(weight))

    monkeypatch.setattr("transformers.models.lfm2.modeling_lfm2.causal_conv1d_fn", dilated)
    assert_interpreted_as_transformers(family_model(tmp_path, "lfm2"))
