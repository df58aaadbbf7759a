"""A format that a pass chooses is stored exactly, or refused while planning."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import llmc
from tests.support.models import reference_logits, tiny_model

NF4 = llmc.Grid(4, 32, normal_float=True)
PLACES = [{"before": "quantize"}, {"after": "quantize"}, {"after": "specialize"}]
IDS = list(range(3, 290, 19))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@dataclass(frozen=True)
class Store(llmc.Pass):
    make: Callable
    op: str = "linear"
    module: str = "o_proj"

    def rewrite(self, node):
        return node.with_weights(weight=self.make(node.weight)) if node.matches(self.op, self.module) else None


def on(grid, **where):
    return Store(lambda weight: llmc.RoundedWeight(weight, grid), **where)


@pytest.mark.parametrize("place", PLACES, ids=str)
@pytest.mark.parametrize(
    ("target", "precision", "step", "words"),
    [
        ("onnx", "FP32", on(NF4), "as nf4g32"),
        ("onnx-genai", "FP32", on(NF4), "as nf4g32"),
        ("executorch", "A8W8", on(llmc.Grid(4, 32, False, True, normal_float=True)), "as nf4g32"),
        ("qnn", "A16W8", on(llmc.Grid(4, None, False, normal_float=True)), "as nf4"),
        ("openvino", "FP32", on(llmc.Grid(8, 32, normal_float=True)), "as nf8g32"),
        ("onnx", "FP32", on(llmc.Grid(3, 32)), "in 3 bits"),
        ("onnx", "FP32", on(llmc.Grid(4, 24)), "groups of 24"),
        ("executorch", "A8W8", on(llmc.Grid(4, 32)), "scales that a chosen target cannot hold"),
        ("qnn", "A16W8", on(llmc.Grid(4, 32, False)), "scales that a chosen target cannot hold"),
        ("onnx", "FP32", on(llmc.Grid(8, None), op="rms_norm", module="*"), "Keep it as floats"),
    ],
)
def test_a_grid_that_a_target_lacks_is_refused_by_the_plan(model, target, precision, step, words, place):
    options = {"targets": target, "precision": precision, "shapes": "16t32c", "dry_run": True}
    with pytest.raises(llmc.UnsupportedError, match=f"^Pass store: .*{words}"):
        llmc.export(model, passes=[{"pass": step, **place}], **options)


def test_floats_after_quantize_are_refused_where_a_target_holds_none(model):
    passes = [{"pass": Store(lambda weight: llmc.MappedWeight(torch.neg, weight)), "after": "quantize"}]
    with pytest.raises(llmc.UnsupportedError, match="as 32-bit floats"):
        llmc.export(model, targets="qnn", precision="A16W8", shapes="16t32c", passes=passes, dry_run=True)


@pytest.mark.parametrize(
    ("target", "grid"), [("openvino", NF4), ("onnx", llmc.Grid(4, 16, signed_scales=True, stepped_scales=True))]
)
def test_a_grid_that_a_target_holds_gives_the_rounded_models_logits(model, tmp_path, target, grid):
    tensors, name = load_file(model / "model.safetensors"), "model.layers.0.self_attn.o_proj.weight"
    rounded = llmc.RoundedWeight(llmc.ArrayWeight(tensors[name]), grid).read()
    assert (rounded - tensors[name]).norm() < 0.11 * tensors[name].norm()
    save_file(tensors | {name: rounded}, shutil.copytree(model, tmp_path / "rounded") / "model.safetensors")
    options = {"targets": target, "precision": "FP32", "shapes": "16t32c", "verify": False}
    bundle = llmc.export(model, output=tmp_path / "out", passes=[on(grid)], **options)
    np.testing.assert_allclose(bundle.load().logits(IDS), reference_logits(tmp_path / "rounded", IDS), atol=5e-3)


def spoiled_in_the_last_row(grid, integer=0, factor=1.0):
    def make(weight):
        integers, scales = llmc.RoundedWeight(weight, grid).read_quantized(0, weight.rows)
        integers[-1, 0] = integer
        scales[-1] *= factor
        return llmc.QuantizedArray(llmc.QuantizedTile(integers, scales), grid)

    return make


class WithOffset(llmc.RoundedWeight):
    def read_rows(self, start, stop):
        return super().read_rows(start, stop) + 0.1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (spoiled_in_the_last_row(llmc.Grid(4, 32), integer=9), "must lie in"),
        (spoiled_in_the_last_row(llmc.Grid(4, 32), factor=1 / 3), "grid.storable"),
        (spoiled_in_the_last_row(llmc.Grid(4, 32, signed_scales=False), factor=-1), "must be positive"),
        (lambda weight: WithOffset(weight, llmc.Grid(4, 32)), "other values than its integers times its scales"),
    ],
)
def test_values_off_the_grid_are_found_in_any_row(model, tmp_path, make, words):
    with pytest.raises(llmc.Error, match=f"^Pass store .*o_proj.*{words}"):
        llmc.export(model, output=tmp_path / "out", precision="FP32", shapes="4t8c", passes=[Store(make)], verify=False)
