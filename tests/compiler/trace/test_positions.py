"""Scaled rotary embeddings, and position encodings that end or change."""

import numpy as np
import pytest

from llmc.errors import UnsupportedError
from tests.support.families import LLAMA3_SCALING
from tests.support.models import reference_logits, tiny_model
from tests.support.tracing import (
    IDS,
    assert_interpreted_as_transformers,
    assert_runs_as_transformers,
    edit_config,
    export_fp32,
    traced,
)

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}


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


def test_long_rope_is_exported_up_to_its_switch_and_refused_beyond(tmp_path):
    folder = tiny_model(
        tmp_path / "model", "phi3", original_max_position_embeddings=16, rope_parameters=dict(LONG_ROPE)
    )
    assert_runs_as_transformers(export_fp32(folder, shapes="8t16c"), folder, ids=IDS[:16])
    with pytest.raises(UnsupportedError, match=r"after 16 tokens.*cache of 64.*at most 16c"):
        export_fp32(folder, shapes="8t64c", output=tmp_path / "long")


def test_dynamic_scaling_leaves_no_trace_of_a_longer_attempt(copied):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    edit_config(copied, max_position_embeddings=28, rope_parameters=rope)
    with pytest.raises(UnsupportedError, match="at most 28c"):
        traced(copied, 64)
    assert_interpreted_as_transformers(copied, traced(copied, 28, preferred=64).program)


@pytest.mark.parametrize("model_type", ["gpt2", "opt", "ctrl"])
def test_a_table_of_positions_limits_the_cache(tmp_path, model_type):
    folder = tiny_model(tmp_path, model_type, max_position_embeddings=20)
    assert traced(folder, 8, preferred=64).positions == 20
    with pytest.raises(UnsupportedError, match="at most 20c"):
        traced(folder, 21)
