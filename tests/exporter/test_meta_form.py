"""Tiny random checkpoints in the form of Meta's SpinQuant and QLoRA files, against ExecuTorch's own eager model."""

import base64
import json

import numpy as np
import pytest
import torch

import llmc
from llmc.errors import InputError
from tests.support import mediatek_exports
from tests.support.executorch_files import product_integers, without_workers
from tests.support.runtime_bundles import random_ids

PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 512, "multiple_of": 512}
PARAMS |= {"norm_eps": 1e-5, "rope_theta": 500_000.0, "use_scaled_rope": True, "quantization_args": {"group_size": 32}}
LAYER = {
    "attention.wq": (64, 64),
    "attention.wk": (32, 64),
    "attention.wv": (32, 64),
    "attention.wo": (64, 64),
    "feed_forward.w1": (512, 64),
    "feed_forward.w2": (64, 512),
    "feed_forward.w3": (512, 64),
}
IDS = random_ids(24)


def meta_model(folder, rank=0, **changes):
    folder.mkdir()
    torch.manual_seed(0)
    state = {"norm.weight": 1 + torch.randn(64) / 5}
    for name in ("tok_embeddings", "output"):
        state[f"{name}.weight"] = torch.randint(-128, 128, (512, 64), dtype=torch.int8)
        state[f"{name}.scales"] = (1 + torch.rand(512, 1)) / 800
    for layer in ("layers.0", "layers.1"):
        state |= {f"{layer}.{name}_norm.weight": 1 + torch.randn(64) / 5 for name in ("attention", "ffn")}
        for name, (rows, columns) in LAYER.items():
            state[f"{layer}.{name}.weight"] = torch.randint(-8, 8, (rows, columns), dtype=torch.int8)
            state[f"{layer}.{name}.scales"] = (1 + torch.rand(rows, columns // 32)) / 7 / columns**0.5
            for side, shape in {"A": (rank, columns), "B": (rows, rank)}.items() if rank else ():
                state[f"{layer}.{name}.adaptor.{side}.weight"] = (torch.randn(shape) / 16).bfloat16()
    torch.save(state, folder / "consolidated.00.pth")
    adapters = {"lora_args": {"rank": rank, "scale": 2.0}} if rank else {}
    (folder / "params.json").write_text(json.dumps(PARAMS | adapters | changes))
    ranks = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "tokenizer.model").write_text("".join(ranks))
    return folder


def eager_logits(folder, rank=0):
    from executorch.examples.models.llama.model import Llama2Model
    from executorch.examples.models.llama.source_transformation import spin_quant
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
    from executorch.extension.llm.export.config import llm_config as settings

    config = settings.LlmConfig()
    config.base.model_class = settings.ModelType.llama3_2
    config.base.checkpoint, config.base.params = str(folder / "consolidated.00.pth"), str(folder / "params.json")
    config.base.preq_mode, config.base.use_lora = settings.PreqMode.preq_8da4w_out_8da8w, rank
    config.quantization.use_qat, config.debug.generate_full_logits = bool(rank), True
    config.quantization.use_spin_quant = None if rank else settings.SpinQuant.native
    model = Llama2Model(config).get_eager_model().float()
    if not rank:
        spin_quant.inject_fast_hadamard_transform_native_for_spin_quant(model)
    with torch.no_grad():
        return model(torch.tensor([IDS]))[0].numpy()


def logits(bundle):
    with llmc.load(bundle.path, threads=1) as session:
        return np.asarray(session.logits(IDS))


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("rank", [0, 4], ids=["SpinQuant", "QLoRA"])
def test_it_matches_executorchs_eager_model(tmp_path, monkeypatch, rank):
    from executorch.examples.models.llama.source_transformation import quantize
    from torchao.quantization import linear_quant_modules, utils

    folder = meta_model(tmp_path / "model", rank)
    found = logits(llmc.export(folder, output=tmp_path / "out", precision="FP32", shapes="8t32c"))
    assert relative_error(found, eager_logits(folder, rank)) < 0.05
    # That model also rounds activations to 8 bits. Without that, only the scales' rounding to float16 is left.
    for module in (linear_quant_modules, utils, quantize):
        monkeypatch.setattr(module, "per_token_dynamic_quant", lambda x, **_: x, raising=False)
    assert relative_error(found, eager_logits(folder, rank)) < 0.002


@pytest.mark.parametrize("rank", [0, pytest.param(4, marks=pytest.mark.full)], ids=["SpinQuant", "QLoRA"])
@pytest.mark.parametrize("target", ["executorch", pytest.param("executorch-llm", marks=pytest.mark.full)])
def test_it_exports_to_executorch_with_its_own_integers(tmp_path, rank, target):
    folder = meta_model(tmp_path / "model", rank)
    options = {"targets": target, "precision": "A8W8", "shapes": "8t64c,1t64c"}
    with without_workers():
        bundle = llmc.export(folder / "consolidated.00.pth", output=tmp_path / "out", **options)
    assert relative_error(logits(bundle), eager_logits(folder, rank)) < 0.06
    if target == "executorch":
        files = [bundle.path / stage.graphs[0].file for stage in bundle.manifest.targets[target].stages[1:]]
        rows = {tuple(row) for file in files for matrix in product_integers(file) for row in matrix.tolist()}
        matrices = [x for name, x in torch.load(folder / "consolidated.00.pth").items() if x.dtype == torch.int8]
        assert {tuple(row) for matrix in matrices[1:] for row in matrix.tolist()} <= rows


@pytest.mark.full
def test_spinquant_exports_to_mediatek_once_requantized(tmp_path):
    folder = meta_model(tmp_path / "model")
    with pytest.raises(InputError, match=r"groups of 32.*--requantize"):
        mediatek_exports.export(folder, tmp_path / "out", precision="A16W4")
    for precision, method, limit in (("A16W8", "rtn", 0.06), ("A16W4", "gptq", 0.5)):
        options = {"precision": precision, "method": method, "requantize": True}
        bundle = mediatek_exports.export(folder, tmp_path / precision, **options)
        assert relative_error(logits(bundle), eager_logits(folder)) < limit


def test_the_tokenizer_gets_llama_3s_special_tokens_and_template(tmp_path):
    from llmc.exporter.text_files import write_text_files
    from llmc.runtime.text import Tokenizer

    write_text_files(meta_model(tmp_path / "model"), {}, tmp_path, False)
    turn = [256, 262, *b"user", 263, *b"\n\nHi", 265, 262, *b"assistant", 263, *b"\n\n"]
    assert Tokenizer(tmp_path).encode_chat([{"role": "user", "content": "Hi"}]) == turn
    assert json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"] == [257, 264, 265]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"moe_args": {}}, "moe_args: Extra inputs"),
        ({"vocab_size": -1}, "vocab_size"),
        ({"multiple_of": 96}, "192 wide, which is not a power of two"),
        ({"quantization_args": None}, "has no quantization_args"),
        ({"dim": 128}, "Use the config that these weights were saved with"),
    ],
)
def test_other_params_are_refused_by_name(tmp_path, changes, named):
    with pytest.raises(InputError, match=named):
        llmc.export(meta_model(tmp_path / "model", **changes), dry_run=True)
