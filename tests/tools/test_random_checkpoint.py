import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from llmc.compiler.checkpoint import open_checkpoint
from tests.support.families import family_model
from tools.random_checkpoint import CONFIGS, list_weights, main, write_checkpoint

SMALL = {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "vocab_size": 800}


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-3.2-1b", 1_235_814_400),
        ("llama-3.2-3b", 3_212_749_824),
        ("llama-3.1-8b", 8_030_261_248),
        ("qwen3-0.6b", 596_049_920),
        ("qwen3-1.7b", 1_720_574_976),
        ("qwen3-30b-a3b", 30_532_122_624),
        ("granite-3.1-1b-a400m", 1_334_628_352),
        ("lfm2-1.2b", 1_170_340_608),
        ("smollm2-135m", 134_515_008),
    ],
)
def test_sizes_are_those_of_the_public_models(name, parameters):
    assert sum(weight.nbytes for weight in list_weights(CONFIGS[name])) == 2 * parameters


@pytest.mark.parametrize("name", ["llama-3.1-8b", "qwen3-0.6b"])
def test_transformers_loads_and_runs_the_result(tmp_path, name):
    write_checkpoint(tmp_path, CONFIGS[name] | SMALL | {"num_hidden_layers": 3}, shard_bytes=100_000)
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Héllo 🙂"}], add_generation_prompt=True).input_ids
    assert "Héllo 🙂<|eot_id|><|start_header_id|>assistant" in tokenizer.decode(ids)
    assert (len(tokenizer), ids[0]) == (800, model.config.bos_token_id)
    assert tokenizer.eos_token_id in model.generation_config.eos_token_id
    assert 1 < model(torch.tensor([ids])).logits.std() < 4


def test_a_cut_model_is_a_part_of_the_whole_and_seeds_differ(tmp_path):
    def weight(layers, seed):
        folder = tmp_path / f"{layers}-{seed}"
        write_checkpoint(folder, CONFIGS["llama-3.2-1b"] | SMALL | {"num_hidden_layers": layers}, seed)
        return open_checkpoint(folder).tensors["model.norm.weight"].read()

    assert torch.equal(weight(1, 0), weight(2, 0))
    assert not torch.equal(weight(1, 1), weight(1, 2))


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_5", "granite4"])
def test_any_config_gives_a_checkpoint_that_transformers_runs(tmp_path, family):
    config = family_model(tmp_path / "source", family, vocab_size=800) / "config.json"
    main([str(config), str(tmp_path / "random"), "--layers", "3"])
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "random", dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    assert len(model.model.layers) == 3
    assert 0.3 < model(torch.arange(20)[None]).logits.std() < 4


def test_config_only_and_a_folder_that_is_taken(tmp_path):
    main(["llama-3.2-3b", str(tmp_path), "--config-only", "--layers", "4"])
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
    assert AutoConfig.from_pretrained(tmp_path).num_hidden_layers == 4
    with pytest.raises(SystemExit):
        main(["qwen3-0.6b", str(tmp_path), "--config-only"])
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "llama"
