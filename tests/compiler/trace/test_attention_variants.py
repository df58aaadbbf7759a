"""Families with ALiBi or attention sinks, against transformers."""

import numpy as np
import pytest
import torch

from llmc.compiler.checkpoint import open_checkpoint
from llmc.compiler.interpreter import run_program
from llmc.compiler.trace import SourceNetwork, trace
from llmc.errors import UnsupportedError
from llmc.verification.reference import Reference
from tests.support.families import ALTERNATING, ATTENTION_VARIANTS
from tests.support.models import reference_logits, tiny_model
from tests.support.programs import fused_program
from tests.support.tracing import IDS, TOLERANCE, assert_interpreted_as_transformers, traced

FALCON = {"model_type": "falcon", "alibi": True}

# name -> the weight that its attention needs, and the arguments of `tiny_model`
MODELS = {
    "bloom": ("slopes", ATTENTION_VARIANTS["bloom"]),
    "bloom with 6 heads": ("slopes", {"model_type": "bloom", "hidden_size": 48, "num_attention_heads": 6}),
    "mpt": ("slopes", ATTENTION_VARIANTS["mpt"]),
    "falcon": ("slopes", FALCON),
    "granite_swa": ("sinks", ATTENTION_VARIANTS["sinks"]),
    # These two are mixtures of experts, here with dense layers only.
    "flint": ("sinks", {"model_type": "flint", "mlp_only_layers": [0, 1], **ALTERNATING}),
    "mimo_v2_flash": (
        "sinks",
        {"model_type": "mimo_v2_flash", "mlp_layer_types": ["dense"] * 2, "head_dim": 24, "v_head_dim": 16}
        | ALTERNATING,
    ),
}


def streamed_logits(source, ids):
    reference = Reference(source)
    return reference.logits(reference.run(torch.tensor([ids])).final, 0, reference.vocabulary)


@pytest.mark.parametrize("name", MODELS)
def test_a_family_matches_transformers_and_would_not_without_its_sinks_or_slopes(tmp_path, name):
    role, config = MODELS[name]
    folder = tiny_model(tmp_path, **config)
    program, expected = fused_program(folder), reference_logits(folder, IDS)
    assert_interpreted_as_transformers(folder, program)
    without = program.rewrite(lambda node: node.with_weights(**{role: None}))
    assert np.abs(run_program(without, IDS).numpy() - expected).max() > 0.1
    streamed = streamed_logits(SourceNetwork(open_checkpoint(folder), str), IDS)
    np.testing.assert_allclose(streamed, expected, atol=TOLERANCE)


@pytest.mark.parametrize(
    "config",
    [{"model_type": "bloom"}, {"model_type": "mpt", "max_seq_len": 65536}, FALCON],
    ids=lambda c: c["model_type"],
)
def test_a_long_context_has_the_same_slopes_and_no_window(tmp_path, config):
    """With 16 heads the steepest bias passes -10,000, as a mask does. A square of these positions would take 69 GB."""
    folder = tiny_model(tmp_path, num_attention_heads=16, num_hidden_layers=1, **config)
    assert traced(folder, 32768).program.graph.key == traced(folder, 32).program.graph.key


def test_mpt_has_no_bias_past_its_length(tmp_path):
    with pytest.raises(UnsupportedError, match="at most 20c"):
        traced(tiny_model(tmp_path, "mpt", max_seq_len=20))


def test_alibi_in_bfloat16_is_computed_exactly_with_a_warning(tmp_path, caplog):
    folder = tiny_model(tmp_path, num_attention_heads=16, **FALCON)
    source = SourceNetwork(open_checkpoint(folder), str)
    logits = run_program(trace(source, 32).program, IDS)
    assert "rounds its ALiBi bias to bfloat16" in caplog.text
    assert TOLERANCE < np.abs(logits.numpy() - reference_logits(folder, IDS)).max() < 0.05
    np.testing.assert_allclose(logits, streamed_logits(source, IDS), atol=TOLERANCE)
