"""Scaled rotary embeddings, and position encodings that end or change."""

import numpy as np
import pytest
import torch
from transformers.models.llama import modeling_llama

from llmc.compiler.structure import crop_positions, position_switch
from llmc.errors import UnsupportedError
from tests.support.families import LLAMA3_SCALING, LONGROPE_SWITCH, family_model
from tests.support.models import reference_logits, tiny_model
from tests.support.programs import fused_program
from tests.support.tracing import (
    IDS,
    assert_interpreted_as_transformers,
    assert_runs_as_transformers,
    edit_config,
    export_fp32,
    traced,
)

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("scaling", [LLAMA3_SCALING, YARN], ids=["llama3", "yarn"])
def test_scaling_counts_in_either_spelling_of_the_config(copied, scaling, version):
    edit_config(copied, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    unscaled = reference_logits(copied, IDS)
    if version == 4:
        edit_config(copied, "rope_parameters", rope_theta=500.0, rope_scaling=scaling)
    else:
        edit_config(copied, rope_parameters={"rope_theta": 500.0, **scaling})
    assert np.abs(reference_logits(copied, IDS) - unscaled).max() > 0.1
    assert_runs_as_transformers(export_fp32(copied), copied)


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("longrope") / "model", "longrope")


@pytest.mark.parametrize("positions", [17, 64])
def test_longrope_matches_on_both_sides_of_its_switch(longrope, positions):
    short, long = (reference_logits(longrope, IDS[:length])[:16] for length in (16, 17))
    assert np.abs(short - long).max() > 0.1
    fused = fused_program(longrope, positions)
    assert len(fused.find("rope")) == 4 and not fused.find("position")
    for program in traced(longrope, positions).program, fused:
        assert position_switch(program) == LONGROPE_SWITCH
        for length in 5, 16, 17, min(positions, len(IDS)):
            assert_interpreted_as_transformers(longrope, program, IDS[:length])


def test_a_cache_within_the_switch_gets_plain_tables(longrope):
    within = traced(longrope, 16, preferred=64)
    assert (within.positions, position_switch(within.program)) == (16, 0)
    cropped = fused_program(longrope, 64).rewrite(crop_positions(16))
    assert cropped.graph.key == fused_program(longrope, 16).graph.key
    assert_runs_as_transformers(export_fp32(longrope, shapes="8t16c"), longrope, ids=IDS[:16])


def by_position(function):
    """Returns a Llama MLP that also multiplies by `function(positions, length)`."""
    return lambda mlp, x: x * function(torch.arange(x.shape[1])[:, None], x.shape[1])


def test_every_table_gets_both_parts_when_one_switches(llama, monkeypatch):
    flat_until_long = by_position(lambda positions, length: (positions * (length > 11)).cos())
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", flat_until_long)
    program = traced(llama).program
    assert {(node.attrs["switch"], node.weight.rows) for node in program.find("position")} == {(11, 11 + 32)}
    for length in 11, 12:
        assert_interpreted_as_transformers(llama, program, IDS[:length])


@pytest.mark.parametrize(
    ("factor", "limit"),
    [
        (lambda positions, length: (positions * (1 + (length > 10) + (length > 20))).cos(), 20),
        (lambda positions, length: 1.0 + (length > 10), 10),
    ],
    ids=["a second switch", "a constant that changes"],
)
def test_other_changes_with_the_length_limit_the_cache(llama, monkeypatch, factor, limit):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", by_position(factor))
    with pytest.raises(UnsupportedError, match=f"at most {limit}c"):
        traced(llama)


def test_dynamic_scaling_leaves_no_trace_of_a_longer_attempt(copied):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    edit_config(copied, max_position_embeddings=28, rope_parameters=rope)
    for positions in 29, 64:
        with pytest.raises(UnsupportedError, match="at most 28c"):
            traced(copied, positions)
    assert_interpreted_as_transformers(copied, traced(copied, 28, preferred=64).program)


@pytest.mark.parametrize("model_type", ["gpt2", "opt", "ctrl"])
def test_a_table_of_positions_limits_the_cache(tmp_path, model_type):
    folder = tiny_model(tmp_path, model_type, max_position_embeddings=20)
    assert traced(folder, 8, preferred=64).positions == 20
    with pytest.raises(UnsupportedError, match="at most 20c"):
        traced(folder, 21)
