import numpy as np
import pytest
import torch

from llmc.compiler.interpreter import run_program
from llmc.compiler.pipeline import Context, run_passes
from llmc.passes.rotate import Rotate, residual_rotation
from tests.support.models import reference_logits, tiny_model
from tests.support.programs import fused_program, random_ids


@pytest.mark.parametrize("width", [1, 7, 64, 172, 576])
def test_the_rotation_is_orthogonal_and_flat(width):
    rotation = residual_rotation(width)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width), atol=1e-5, rtol=0)
    assert rotation.abs().max() <= (2 / width) ** 0.5 + 1e-6


@pytest.mark.parametrize(
    ("family", "config", "residual", "value_heads"),
    [
        ("llama", {"tie_word_embeddings": True}, True, 2),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}, True, 2),
        ("qwen3", {}, True, 2),
        ("gemma", {}, True, 2),  # a (1 + w) norm, grouped heads and a scaled embedding
        ("granite", {"residual_multiplier": 0.3, "embedding_multiplier": 5.0, "logits_scaling": 3.0}, True, 2),
        ("phi3", {}, True, 0),
        ("gemma2", {}, False, 2),  # a weighted norm writes to the residual stream
        ("olmo2", {}, False, 2),
        ("gpt2", {}, False, 0),  # a layer norm subtracts the mean
    ],
)
def test_with_rounding_off_the_logits_do_not_move(tmp_path, family, config, residual, value_heads):
    folder, context, ids = tiny_model(tmp_path, family, **config), Context(), random_ids(20)
    program = run_passes(fused_program(folder), [Rotate()], context)
    assert bool(context.findings["rotation"].pop("obstacle", None)) != residual
    assert context.findings["rotation"] == {"residual": residual, "value_heads": value_heads}
    np.testing.assert_allclose(run_program(program, ids), reference_logits(folder, ids), atol=2e-5)


def test_a_tied_head_stays_tied(tmp_path):
    before = fused_program(tiny_model(tmp_path, tie_word_embeddings=True))
    after = run_passes(before, [Rotate()], Context())
    table = after.find("embedding")[0].weight
    assert after.graph.output.weight is table
    assert not torch.allclose(table.read(), before.find("embedding")[0].weight.read(), atol=0.01)
