"""Checkpoints as people have them."""

import logging
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import dynamic_module_utils

import llmc
from llmc.compiler.checkpoint import StoredTensor
from llmc.compiler.interpreter import run_program
from llmc.errors import InputError, UnsupportedError
from tests.support.models import tiny_model
from tests.support.programs import fused_program
from tests.support.tracing import (
    IDS,
    assert_interpreted_as_transformers,
    assert_runs_as_transformers,
    edit_config,
    edit_tensors,
    export_fp32,
    traced,
)

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("says_tied", "edit", "is_tied"),
    [
        (False, lambda tensors: None, False),
        (True, lambda tensors: tensors.pop(HEAD), True),
        (True, lambda tensors: tensors.pop(EMBEDDING), True),
        (True, lambda tensors: tensors[HEAD].copy_(tensors[EMBEDDING]), True),
        (True, lambda tensors: None, False),
    ],
    ids=["untied", "no head", "only the head", "both saved", "said to be tied but different"],
)
def test_the_head_is_the_one_that_transformers_uses(copied, says_tied, edit, is_tied):
    edit_config(copied, tie_word_embeddings=says_tied)
    edit_tensors(copied, edit)
    graph = traced(copied).program.graph
    assert (graph.output.weight is graph.find("embedding")[0].weight) == is_tied
    assert_runs_as_transformers(export_fp32(copied), copied)


@pytest.mark.parametrize("name", [HEAD, UP, "model.norm.weight"])
def test_a_missing_tensor_is_refused_by_name(copied, name):
    edit_tensors(copied, lambda tensors: tensors.pop(name))
    with pytest.raises(InputError, match=f"Tensor {name} is missing"):
        export_fp32(copied)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_weight_that_is_no_number_is_refused_by_name(copied, tmp_path, value):
    edit_tensors(copied, lambda tensors: tensors[UP][5, 7].fill_(value))
    with pytest.raises(InputError, match=f"Tensor {UP} in model.safetensors holds NaN"):
        export_fp32(copied, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_wrong_shape_is_refused_with_both_shapes(copied):
    edit_tensors(copied, lambda tensors: tensors | {UP: tensors[UP][:100]})
    with pytest.raises(InputError, match=rf"{UP} is \[100, 64\].*needs \[128, 64\]"):
        traced(copied)


def test_integer_matrices_are_refused(copied):
    edit_tensors(copied, lambda tensors: tensors | {UP: tensors[UP].to(torch.int8)})
    with pytest.raises(UnsupportedError, match=f"{UP} is quantized"):
        traced(copied)


def test_missing_prefixes_and_extra_tensors_change_nothing(llama, copied):
    extra = {"v_head.weight": torch.ones(1, 64), "layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    edit_tensors(copied, lambda tensors: {name.removeprefix("model."): item for name, item in tensors.items()} | extra)
    assert_interpreted_as_transformers(llama, traced(copied).program)


def test_a_pickled_checkpoint_exports(llama, copied):
    torch.save(load_file(copied / "model.safetensors"), copied / "pytorch_model.bin")
    (copied / "model.safetensors").unlink()
    assert_runs_as_transformers(export_fp32(copied), llama)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2"])
def test_tracing_and_fusing_read_no_weight(tmp_path, monkeypatch, model_type):
    folder = tiny_model(tmp_path, model_type)
    with monkeypatch.context() as patch:
        patch.setattr(StoredTensor, "read", lambda self, *_: pytest.fail(f"{self.name} was read"))
        program = fused_program(folder)
    assert_interpreted_as_transformers(folder, program)


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ({"model_type": "lama"}, UnsupportedError, "knows no model type 'lama'"),
        ({"model_type": "vit"}, UnsupportedError, "not a causal language model"),
        ({"model_type": "t5", "is_encoder_decoder": True}, UnsupportedError, "has an encoder"),
        ({"hidden_size": "wide"}, InputError, "rejects config.json.*hidden_size"),
        ({"hidden_act": "swoosh"}, UnsupportedError, "cannot build.*swoosh"),
    ],
)
def test_a_config_that_gives_no_decoder_is_refused(copied, config, error, message):
    edit_config(copied, **config)
    with pytest.raises(error, match=message):
        traced(copied)


def test_a_bidirectional_model_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="attend to later ones"):
        traced(tiny_model(tmp_path, "bert"))


# In the style of transformers 4: its own attention and mask, and tensors that only __init__ computes.
OWN_CODE = """
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

Path({marker!r}).touch()


class OwnConfig(PreTrainedConfig):
    model_type = "own"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.register_buffer("mask", torch.ones(64, 64).tril().bool(), persistent=False)
        self.register_buffer("frequencies", torch.ones(16))
        self.shift = torch.linspace(-1, 1, 16)

    def forward(self, x):
        length = x.shape[1]
        x = x + self.shift + torch.outer(torch.arange(length), self.frequencies).sin()
        q, k, v = self.qkv(x).view(1, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        scores = (q @ k.transpose(-1, -2)).masked_fill(~self.mask[:length, :length], float("-inf"))
        return x + (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(320, 16)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 320))
        self.post_init()

    def _init_weights(self, module):
        pass

    def forward(self, input_ids, **_):
        x = self.embed_tokens(input_ids)
        for block in self.blocks:
            x = block(x)
        return CausalLMOutput(logits=self.head(x))
"""


@pytest.fixture
def own_code(copied, tmp_path, monkeypatch):
    """A checkpoint with code, the file that the code touches when it runs, and the model that was saved."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    marker, code = tmp_path / "ran", tmp_path / "code"
    (copied / "own.py").write_text(OWN_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(copied, model_type="own", auto_map=classes)
    shutil.copytree(copied, code)
    config = dynamic_module_utils.get_class_from_dynamic_module("own.OwnConfig", code)()
    torch.manual_seed(0)
    model = dynamic_module_utils.get_class_from_dynamic_module("own.OwnModel", code)(config).eval()
    model.blocks[1].frequencies.uniform_()
    save_file(model.state_dict(), copied / "model.safetensors", {"format": "pt"})
    marker.unlink()
    yield copied, marker, model.requires_grad_(False)
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def test_a_checkpoint_s_code_runs_only_when_trusted(own_code):
    folder, marker, model = own_code
    with pytest.raises(UnsupportedError, match="--trust-remote-code"):
        export_fp32(folder)
    assert not marker.exists()
    bundle = export_fp32(folder, trust_remote_code=True, chunks=2)
    assert marker.exists()
    np.testing.assert_allclose(llmc.load(bundle).logits(IDS), model(torch.tensor([IDS])).logits[0], atol=1e-4)


def test_untrusted_code_beside_a_known_type_is_left_alone(copied, tmp_path):
    (copied / "own.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran")))
    edit_config(copied, auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"})
    assert_runs_as_transformers(export_fp32(copied), copied)
    assert not (tmp_path / "ran").exists()


def test_a_missing_buffer_takes_its_default_with_a_warning(own_code, caplog):
    folder, _, model = own_code
    edit_tensors(folder, lambda tensors: tensors.pop("blocks.1.frequencies"))
    with caplog.at_level(logging.WARNING, "llmc"):
        program = traced(folder, trust_remote_code=True).program
    assert "blocks.1.frequencies" in caplog.text
    model.blocks[1].frequencies.fill_(1)
    np.testing.assert_allclose(run_program(program, IDS), model(torch.tensor([IDS])).logits[0], atol=1e-4)
