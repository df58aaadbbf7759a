from dataclasses import replace

import pytest
import torch
from hypothesis import given, strategies as st

from llmc.compiler.capabilities import Capabilities, common
from llmc.compiler.interpreter import run_program
from llmc.compiler.pipeline import Context, run_passes
from llmc.compiler.weights import ArrayWeight, Grid, MappedWeight, RoundedWeight
from llmc.compiler.weights.saved import SavedQuantized
from llmc.errors import InputError, UnsupportedError
from llmc.passes.quantize import Formats, Quantize, WeightRule
from llmc.passes.quantize.gptq.hessian import Hessian
from tests.support.models import tiny_model
from tests.support.programs import calibrating_context, divergence, fused_program, random_ids

HELD_OUT = [random_ids(64, seed) for seed in range(4)]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return fused_program(tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True))


def loss(reference, quantized):
    return sum(divergence(run_program(reference, ids), run_program(quantized, ids)) for ids in HELD_OUT) / len(HELD_OUT)


def storage(program):
    return {node.module: node.weight.storage for node in program.find() if node.op in ("linear", "embedding")}


def with_weight(program, module, function):
    def change(node):
        return node.with_weights(weight=MappedWeight(function, node.weight)) if node.matches(module=module) else None

    return program.rewrite(lambda node: change(node) if "weight" in node.weights else None)


grids = st.builds(Grid, st.sampled_from([4, 8]), st.sampled_from([None, 16, 32]), st.booleans(), st.booleans())


@given(grid=grids, columns=st.integers(1, 70), magnitude=st.sampled_from([0, 1e-2, 1, 1e3]))
def test_rounding_stays_on_the_grid_and_survives_the_cache(tmp_path_factory, grid, columns, magnitude):
    values = magnitude * torch.randn(5, columns, generator=torch.Generator().manual_seed(columns))
    weight = RoundedWeight(ArrayWeight(values), grid)
    integers, scales = tile = weight.read_quantized(0, 5)
    assert grid.lowest <= integers.min() <= integers.max() <= grid.highest
    assert (scales != 0).all() and (grid.signed_scales or (scales > 0).all())
    assert torch.equal(scales.half().float(), scales)
    assert not grid.bfloat16_scales or torch.equal(scales.bfloat16().float(), scales)
    assert (grid.grouped(weight.read() - values).abs() <= 1.05 * scales.abs()[..., None]).all()

    path = tmp_path_factory.mktemp("saved") / "weight"
    SavedQuantized.write(path, grid, [tile])
    assert torch.equal(SavedQuantized(path, weight.shape, grid, "w", "key").read_rows(1, 4), weight.read_rows(1, 4))


def test_embedding_and_head_get_eight_bits_and_stay_one_weight(program):
    quantized = run_passes(program, [Quantize(Formats(4))], Context())
    assert quantized.find("embedding")[0].weight is quantized.graph.output.weight
    assert storage(quantized)["lm_head"] == "i8"
    assert storage(quantized)["model.layers.0.mlp.up_proj"] == "i4g64"


def test_the_last_matching_override_wins(program):
    rules = (WeightRule("v_proj", 8), WeightRule("layers.1.*", 16), WeightRule("lm_head", 4, 32))
    formats = storage(run_passes(program, [Quantize(Formats(4, 32, rules))], Context()))
    assert formats["model.layers.0.self_attn.v_proj"] == "i8"
    assert formats["model.layers.0.self_attn.q_proj"] == "i4g32"
    assert formats["model.layers.1.self_attn.v_proj"] == "f16"
    assert formats["model.embed_tokens"] == formats["lm_head"] == "i4g32"


def test_an_override_that_matches_nothing_is_refused(program):
    with pytest.raises(InputError, match=r"'vproj' matches no module.*v_proj"):
        run_passes(program, [Quantize(Formats(4, None, (WeightRule("vproj", 8),)))], Context())


def test_the_grid_is_one_that_every_target_holds(program):
    strict = Capabilities(groups={4: (32,), 8: (None,)}, signed_scales=False, bfloat16_scales=True)
    context = Context(common([Capabilities(), strict]))
    grid = run_passes(program, [Quantize(Formats(4))], context).find("linear")[0].weight.grid
    assert (grid.group_size, grid.signed_scales, grid.bfloat16_scales) == (32, False, True)
    with pytest.raises(UnsupportedError, match="one of: 32"):
        run_passes(program, [Quantize(Formats(4, 64))], context)


def test_the_factor_solves_the_damped_system():
    x = torch.randn(600, 2000, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.5, 3, 600)[:, None]
    hessian = Hessian(600, "cpu")
    for part in x.split(512, 1):
        hessian.add(part.contiguous())
    factor = hessian.factor()
    product, exact = factor.lower @ factor.lower.T, (x @ x.T)[factor.order][:, factor.order]
    torch.testing.assert_close(product.tril(-1), exact.tril(-1), atol=0.05, rtol=0)
    assert (product.diagonal() > exact.diagonal()).all()
    torch.testing.assert_close(product @ factor.solve_(x[:, :5].clone()), x[:, :5], atol=1e-3, rtol=0)


@pytest.mark.parametrize("group_size", [32, "channel"])
def test_calibration_beats_plain_rounding(tmp_path, program, group_size):
    plain, fitted = (
        run_passes(program, [Quantize(Formats(4, group_size), calibrated)], calibrating_context(tmp_path))
        for calibrated in (False, True)
    )
    assert storage(plain) == storage(fitted)
    assert loss(program, fitted) < 0.8 * loss(program, plain)


def test_spilling_to_disk_changes_no_integer(tmp_path, program):
    held, spilled = (
        run_passes(program, [Quantize(Formats(4), True)], calibrating_context(tmp_path / str(spill), spill=spill))
        for spill in (False, True)
    )
    for a, b in zip(held.find("linear"), spilled.find("linear"), strict=True):
        assert torch.equal(a.weight.read(), b.weight.read())


@pytest.mark.parametrize("spare_bytes", [0, 6000])
def test_degenerate_data_and_weights_do_not_stop_calibration(tmp_path, program, spare_bytes):
    dead_channel = with_weight(program, "input_layernorm", lambda gain: gain * (torch.arange(64) != 3))
    zero_row = with_weight(dead_channel, "up_proj", lambda rows: rows * (torch.arange(len(rows)) != 5)[:, None])
    broken = with_weight(zero_row, "layers.1.self_attn.v_proj", torch.zeros_like)
    context = calibrating_context(tmp_path, [[7] * 8])
    fitted = run_passes(broken, [Quantize(Formats(4), True, spare_bytes)], context)
    assert not fitted.find("linear", "up_proj")[0].weight.read()[5].any()
    assert loss(broken, fitted) < 1.5 * loss(broken, run_passes(broken, [Quantize(Formats(4))], context))


@pytest.mark.parametrize("width", [172, 77])
def test_a_width_that_the_group_does_not_divide(tmp_path, width):
    odd = fused_program(tiny_model(tmp_path / "model", intermediate_size=width))
    context = calibrating_context(tmp_path / "cache")
    plain, fitted = (run_passes(odd, [Quantize(Formats(4, 32), flag)], context) for flag in (False, True))
    assert loss(odd, fitted) < loss(odd, plain) < 0.15
    with pytest.raises(UnsupportedError, match=f"down_proj is {width} wide"):
        run_passes(odd, [Quantize(Formats(4, 32))], replace(context, capabilities=Capabilities(short_groups=False)))


def test_an_untied_head_at_four_bits_is_calibrated(tmp_path):
    untied = fused_program(tiny_model(tmp_path / "model", tie_word_embeddings=False))
    formats, context = Formats(8, None, (WeightRule("lm_head", 4),)), calibrating_context(tmp_path / "cache")
    plain, fitted = (run_passes(untied, [Quantize(formats, flag)], context) for flag in (False, True))
    assert loss(untied, fitted) < 0.9 * loss(untied, plain)


@pytest.mark.parametrize("calibrated", [False, True])
def test_spare_bytes_go_to_the_matrix_that_matters_most(tmp_path, program, calibrated):
    touchy = with_weight(program, "layers.1.mlp.down_proj", lambda rows: 20 * rows)
    touchy = with_weight(touchy, "layers.0.mlp.down_proj", lambda rows: rows / 20)
    context = calibrating_context(tmp_path)
    plain = run_passes(touchy, [Quantize(Formats(4, 64), calibrated)], context)
    mixed = run_passes(touchy, [Quantize(Formats(4, 64), calibrated, 24_000)], context)
    assert 20_000 < mixed.weight_bytes - plain.weight_bytes <= 24_000
    assert storage(mixed)["model.layers.1.mlp.down_proj"] == "i8"
    assert storage(mixed)["model.layers.0.mlp.down_proj"] == "i4g64"
    assert loss(touchy, mixed) < 0.6 * loss(touchy, plain)
