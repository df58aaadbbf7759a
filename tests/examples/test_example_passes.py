import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

import llmc
from llmc.compiler.checkpoint import StoredTensor
from llmc.compiler.weights import base
from llmc.exporter.custom_passes.loading import make_pass
from tests.support.models import tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples" / "passes"
IDS = list(range(3, 290, 13))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def export(model, tmp_path, example, options, **settings):
    passes = [{"pass": f"{EXAMPLES}/{example}", "options": options}]
    settings = {"precision": "FP32", "shapes": "16t64c,1t64c", "force": True} | settings
    return llmc.export(model, output=tmp_path / "out", passes=passes, **settings)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def logits(model):
    return model(torch.tensor([IDS]), use_cache=False).logits[0].numpy()


def save_adapter(model, folder, **config):
    torch.manual_seed(0)
    adapted = get_peft_model(load(model), LoraConfig(r=4, lora_alpha=6, **config))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.1)
    adapted.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "tied", "config"),
    [
        ("llama", False, {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"v_proj": 2}}),
        ("llama", True, {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", True, {"target_modules": ["down_proj", "embed_tokens"]}),
        ("gpt2", True, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_a_merged_adapter_equals_peft(tmp_path, family, tied, config):
    model = tiny_model(tmp_path / "model", family, tie_word_embeddings=tied)
    adapter = save_adapter(model, tmp_path / "lora", **config)
    export(model, tmp_path, "merge_lora.py:MergeLora", {"adapter": str(adapter)})
    expected = logits(PeftModel.from_pretrained(load(model), adapter))
    assert np.abs(expected - logits(load(model))).max() > 0.1
    np.testing.assert_allclose(llmc.load(tmp_path / "out").logits(IDS), expected, atol=2e-4)
    assert str(tmp_path) not in (tmp_path / "out" / "manifest.json").read_text()


def test_an_adapter_is_merged_in_tiles(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model")
    adapter = save_adapter(model, tmp_path / "lora", target_modules=["lm_head", "embed_tokens"])
    sizes, read = [], StoredTensor.read
    monkeypatch.setattr(base, "TILE_ELEMENTS", 1024)
    monkeypatch.setattr(StoredTensor, "read", lambda *given: sizes.append((rows := read(*given)).numel()) or rows)
    export(model, tmp_path, "merge_lora.py:MergeLora", {"adapter": adapter}, dry_run=True)
    assert sizes == []
    export(model, tmp_path, "merge_lora.py:MergeLora", {"adapter": adapter}, verify=False)
    assert max(sizes) == 1024


@pytest.mark.parametrize(
    ("made_for", "config", "words"),
    [
        ({}, {"use_dora": True}, "not use_dora"),
        ({}, {"modules_to_save": ["norm"]}, "is no LoRA factor"),
        ({"num_hidden_layers": 3}, {}, r"layers\.2.* is no LoRA factor"),
        ({"hidden_size": 32}, {}, "q_proj>: The adapter is for a model of another size"),
    ],
)
def test_an_adapter_that_cannot_be_merged_whole_is_refused(tmp_path, made_for, config, words):
    other = tiny_model(tmp_path / "other", **made_for)
    adapter = save_adapter(other, tmp_path / "lora", target_modules=["q_proj"], **config)
    with pytest.raises(llmc.InputError, match=f"Pass merge_lora.*{words}"):
        export(tiny_model(tmp_path / "model"), tmp_path, "merge_lora.py:MergeLora", {"adapter": adapter})


def test_dropped_layers_equal_a_shallower_model(tmp_path):
    folder = tiny_model(tmp_path / "model", num_hidden_layers=4)
    bundle = export(folder, tmp_path, "drop_layers.py:DropLayers", {"layers": [0, 2]}, chunks=2)
    model = load(folder)
    model.model.layers = model.model.layers[1::2]
    assert bundle.manifest.model.layers == 2
    np.testing.assert_allclose(llmc.load(tmp_path / "out").logits(IDS), logits(model), atol=2e-4)
    with pytest.raises(llmc.InputError, match=r"Pass drop_layers: Choose some.*\[0, 1, 2, 3\]"):
        export(folder, tmp_path, "drop_layers.py:DropLayers", {"layers": [4]})


def test_the_clipping_quantizer_is_measured_against_the_source_and_reaches_the_files(tmp_path):
    model = tiny_model(tmp_path / "model")
    settings = {"precision": "A16W4", "method": "rtn", "calibration_tokens": 256, "calibration_window": 64}
    llmc.export(model, output=tmp_path / "plain", shapes="16t64c,1t64c", method="rtn", verify=False)
    plain = llmc.load(tmp_path / "plain").logits(IDS)

    export(model, tmp_path, "clip_quantizer.py:ClipQuantizer", {"ratios": [1]}, verify=False, **settings)
    np.testing.assert_array_equal(llmc.load(tmp_path / "out").logits(IDS), plain)

    bundle = export(model, tmp_path, "clip_quantizer.py:ClipQuantizer", {}, **settings)
    assert not np.allclose(llmc.load(tmp_path / "out").logits(IDS), plain, atol=1e-2)
    assert json.loads((tmp_path / "out" / "report.json").read_text())["verification"]["reference"] == "transformers"
    assert bundle.manifest.recipe["calibration"] == "general"


def test_clipping_beats_rounding_where_activations_are_uneven():
    quantizer = make_pass(f"{EXAMPLES}/clip_quantizer.py:ClipQuantizer", {})
    torch.manual_seed(0)
    source, grid, x = (
        llmc.ArrayWeight(torch.randn(32, 96)),
        llmc.Grid(4, 64),
        torch.randn(512, 96) * torch.rand(96) ** 3,
    )
    clipped = quantizer.run.__globals__["ClippedWeight"](source, grid, x.square().mean(0), quantizer.ratios)

    def error(weight):
        return (x @ (weight.read() - source.read()).T).square().mean()

    assert error(clipped) < 0.9 * error(llmc.RoundedWeight(source, grid))
