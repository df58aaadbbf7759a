"""What cannot be applied is refused by name, before anything is written."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import llmc
from llmc.errors import InputError, UnsupportedError
from llmc.inputs.options import make_options
from tests.support.adapters import edit_config, save_adapter
from tests.support.half_device import skip_the_compiler
from tests.support.models import tiny_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def copy(sources, tmp_path):
    return shutil.copytree(sources.adapters["narrow"], tmp_path / "lora")


def plan(sources, adapter, **options):
    return sources.export(None, adapters={"a": adapter}, dry_run=True, **options)


def edit_tensors(adapter, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / "adapter_model.safetensors").items()}
    edit(tensors)
    save_file(tensors, adapter / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "saved modules"),
        ({"trainable_token_indices": [3]}, "trainable tokens"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "trained biases"),
        ({"init_lora_weights": "pissa"}, "altered base weights.*pissa"),
        ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "aLoRA"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pefts_variants(sources, tmp_path, config, named):
    lora = save_adapter(sources.model, tmp_path / "lora", target_modules=["q_proj"], **config)
    for options in ({"adapters": {"a": lora}}, {"merge_adapter": lora}):
        with pytest.raises(UnsupportedError, match=f"{named}.*merge_and_unload"):
            llmc.export(sources.model, dry_run=True, **options)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"use_next_years_lora": True}, "use_next_years_lora.*does not know"),
        ({"r": 5}, "gives it the rank 5"),
        ({"lora_alpha": "much"}, "lora_alpha cannot be 'much'"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern cannot be"),
        ({"target_modules": ["q_proj", "lm_head"]}, "down_proj, which is no target module"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_does_not_describe_plain_lora_weights(sources, copy, changes, named):
    with pytest.raises(llmc.Error, match=named):
        plan(sources, edit_config(copy, **changes))


def test_tensors_that_are_missing_or_more_than_factors(sources, copy, tmp_path):
    edit_tensors(copy, lambda tensors: tensors["base_model.model.lm_head.base_layer.weight"][7].add_(0.1))
    with pytest.raises(UnsupportedError, match=r"lm_head.*saved modules"):
        sources.export(tmp_path / "out", adapters={"a": copy})
    edit_tensors(copy, lambda tensors: tensors.update({f"{Q}.lora_magnitude_vector": torch.ones(64)}))
    with pytest.raises(UnsupportedError, match="lora_magnitude_vector"):
        plan(sources, copy)
    edit_tensors(copy, lambda tensors: tensors.pop(f"{Q}.lora_B.weight"))
    with pytest.raises(InputError, match=r"lacks lora_B of .*q_proj"):
        plan(sources, copy)
    assert not (tmp_path / "out").exists()


def test_factors_that_are_not_finite(sources, copy, tmp_path):
    edit_tensors(copy, lambda tensors: tensors[f"{Q}.lora_B.weight"][3].fill_(torch.nan))
    with pytest.raises(InputError, match=r"q_proj.lora_B"):
        sources.export(tmp_path / "out", adapters={"a": copy})


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"intermediate_size": 96}, r"down_proj is \[64, 96\]"),
        ({"num_hidden_layers": 3}, "layers.2.* no such matrix"),
        ({"num_hidden_layers": 1}, "layers.1.* no factors"),
    ],
)
def test_an_adapter_of_another_model(sources, tmp_path, config, named):
    lora = save_adapter(tiny_model(tmp_path / "other", **config), tmp_path / "lora", target_modules=["down_proj"])
    with pytest.raises(InputError, match=f"for another model.*{named}"):
        plan(sources, lora)


def test_another_base_name_and_another_chat_template_get_warnings(sources, copy, caplog):
    plan(sources, copy)
    assert not caplog.text
    (copy / "chat_template.jinja").write_text("{{ messages }}")
    plan(sources, edit_config(copy, base_model_name_or_path="someone/else"))
    assert "trained on someone/else" in caplog.text and "differs from the model's chat template" in caplog.text


def test_a_folder_that_is_no_adapter(sources, copy):
    with pytest.raises(InputError, match=r"no adapter_config\.json\. Did you mean .*lora\?"):
        plan(sources, copy.parent)
    with pytest.raises(InputError, match="no adapter folder"):
        plan(sources, copy / "absent")
    (copy / "adapter_model.safetensors").unlink()
    with pytest.raises(InputError, match=r"no adapter_model\.safetensors"):
        plan(sources, copy)


@pytest.mark.parametrize(
    "target",
    ["qnn", "qnn-genai", "executorch", "executorch-llm", "mediatek", "openvino npu4000", "openvino-genai npu4000"],
)
def test_a_target_that_cannot_switch_says_so_before_the_model_is_opened(sources, target, monkeypatch):
    skip_the_compiler(monkeypatch)
    name, *chips = target.split()
    with pytest.raises(UnsupportedError, match=f"Target {name} .*--merge-adapter"):
        llmc.export(
            "./absent",
            precision="A8W4" if "executorch" in name else "A16W4",
            targets=name,
            socs=chips,
            adapters=sources.adapters,
            dry_run=True,
        )


def test_awq_would_rescale_the_matrices_under_an_adapter(sources):
    with pytest.raises(UnsupportedError, match=r"nncf rescales.*--method gptq"):
        plan(sources, sources.adapters["wide"], targets="openvino", precision="A16W4", method="nncf")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"adapters": "./lora"}, "NAME=DIR"),
        ({"adapters": "../up=./lora"}, "cannot name an adapter"),
        ({"adapters": ["a=./x", "A=./y"]}, "repeated"),
        ({"adapters": "a="}, "adapter a has no folder"),
        ({"merge_adapter": ["./x", "./y"]}, "One adapter can be merged"),
    ],
)
def test_bad_options(options, named):
    with pytest.raises(InputError, match=named):
        make_options(None, model="model", **options)
