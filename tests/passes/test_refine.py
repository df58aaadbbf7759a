"""`--refine`: rotations at run time, and error feedback across rows."""

import json

import numpy as np
import pytest
import torch

import llmc
from llmc.compiler.interpreter import run_program
from llmc.compiler.pipeline import Context, run_passes
from llmc.compiler.weights import ArrayWeight, Grid, MappedWeight
from llmc.compiler.weights.signs import exactly_quantized, hadamard
from llmc.errors import InputError
from llmc.passes.quantize import Formats, Quantize, WeightRule
from llmc.passes.quantize.gptq.hessian import Hessian
from llmc.passes.quantize.gptq.row_feedback import round_rows_in_turn
from llmc.passes.quantize.gptq.solver import round_columns_
from llmc.passes.rotate import Rotate
from tests.support import mediatek_exports
from tests.support.executorch_files import without_workers
from tests.support.families import family_model
from tests.support.models import tiny_model
from tests.support.programs import calibrating_context, divergence, fused_program, random_ids

BY_ROW = Formats(4, "channel")


def hadamards(program):
    return [node for node in program.find("linear") if node.module.endswith("_hadamard")]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2"])
def test_rotating_at_run_time_keeps_the_function(tmp_path, model_type):
    program = fused_program(tiny_model(tmp_path, model_type))
    rotated = run_passes(program, [Rotate(BY_ROW)], Context())
    assert len(hadamards(rotated)) == 6
    np.testing.assert_allclose(run_program(rotated, random_ids(20)), run_program(program, random_ids(20)), atol=1e-4)
    assert not hadamards(run_passes(program, [Rotate(Formats(4, 32))], Context()))


@pytest.mark.parametrize("grid", [Grid(4, None), Grid(8, None, False, True), Grid(4, 32, False, stepped_scales=True)])
def test_every_grid_holds_a_sign_matrix_exactly(grid):
    assert torch.equal(exactly_quantized(ArrayWeight(hadamard(64)), grid).read(), hadamard(64))


def test_feedback_across_rows_lowers_the_error_in_the_outputs_metric():
    torch.manual_seed(0)
    rows, directions, hessian = torch.randn(64, 48), torch.randn(64, 12), Hessian(48, "cpu")
    hessian.add(torch.randn(48, 4096))
    factor, covariance, grid = hessian.factor(), directions @ directions.T, Grid(4, None)
    plain = round_columns_(rows.T[factor.order].clone(), factor, grid)
    fed_back = round_rows_in_turn(rows.T[factor.order].clone(), covariance, factor, grid)
    before, after = ((directions.T @ (tile.integers * tile.scales - rows)).square().sum() for tile in (plain, fed_back))
    assert after < before / 2


def test_it_lowers_the_divergence_on_held_out_text_when_gains_are_uneven(tmp_path):
    def uneven(node):
        gains = torch.linspace(-1.5, 1.5, 64).exp() / 2
        inner = node.op == "rms_norm" and node.layer is not None
        return node.with_weights(weight=MappedWeight(torch.mul, node.weight, ArrayWeight(gains))) if inner else None

    program, losses = fused_program(tiny_model(tmp_path / "model")).rewrite(uneven), []
    for passes in ([Rotate(), Quantize(BY_ROW, True)], [Rotate(BY_ROW), Quantize(BY_ROW, True, refine=True)]):
        quantized = run_passes(program, passes, calibrating_context(tmp_path / "cache"))
        held_out = (random_ids(64, seed) for seed in range(4))
        losses.append(sum(divergence(run_program(program, ids), run_program(quantized, ids)) for ids in held_out))
    assert losses[1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        ("onnx", "A16W4"),
        *(
            pytest.param(name, "A8W4", marks=pytest.mark.full)
            for name in ("onnx-genai", "executorch", "executorch-llm")
        ),
        *(
            pytest.param(name, "A16W4", marks=pytest.mark.full)
            for name in ("openvino", "openvino-genai", "executorch", "qnn", "mediatek")
        ),
    ],
)
def test_every_target_runs_a_refined_model(tmp_path, target, precision):
    model = tiny_model(tmp_path / "model", num_hidden_layers=1)
    options = {"precision": precision, "group_size": "channel", "refine": True, "calibration_tokens": 1024}
    options |= {"method": "gptq", "shapes": "8t64c,1t64c", "chunks": 1}
    with without_workers():
        if target == "mediatek":
            bundle = mediatek_exports.export(model, tmp_path / "out", **options)
        else:
            bundle = llmc.export(model, output=tmp_path / "out", targets=target, **options)
    assert json.loads((bundle.path / "report.json").read_text())["verification"]["targets"][target]["kl"] < 0.05
    assert bundle.manifest.recipe["refine"] and bundle.manifest.recipe["rotate"]


@pytest.mark.parametrize(
    "family", ["granite", *(pytest.param(name, marks=pytest.mark.full) for name in ("gemma2", "gpt_oss", "qwen3_5"))]
)
def test_the_backward_pass_takes_constants_from_tracing(tmp_path, family):
    options = {"refine": True, "calibration_tokens": 1024, "shapes": "8t64c", "targets": "native"}
    bundle = llmc.export(family_model(tmp_path / "model", family), output=tmp_path / "out", **options)
    assert bundle.report["verification"]["targets"]["native"]["ran"]


def test_one_matrix_by_row_does_not_cost_the_others_their_rotation(tmp_path):
    context = calibrating_context(tmp_path / "cache")
    formats = Formats(4, None, (WeightRule("*.0.self_attn.k_proj", 4, "channel"),))
    program = run_passes(fused_program(tiny_model(tmp_path / "model")), [Rotate(formats)], context)
    assert context.findings["rotation"]["residual"] and not hadamards(program)


def test_it_needs_gptq(tmp_path):
    with pytest.raises(InputError, match="--refine improves on method gptq"):
        llmc.export(tmp_path, method="rtn", refine=True)
