import json

import pytest
from click.testing import CliRunner
from transformers import AutoModelForImageTextToText, LlavaConfig

import llmc
from llmc.cli.main import main
from tests.support.models import TINY_CONFIG, tiny_tokenizer
from tests.support.runtime_bundles import export

SMALL_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def inspect(path, *flags):
    return CliRunner().invoke(main, ["inspect", str(path), *flags]).stdout


def test_export_and_inspect_say_that_only_the_text_tower_is_kept(tmp_path, caplog):
    config = LlavaConfig(
        text_config={"model_type": "llama", **TINY_CONFIG},
        vision_config={"model_type": "clip_vision_model", **SMALL_VISION},
        image_token_index=319,
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    exported = export(tmp_path / "source", tmp_path, targets=["onnx"])
    assert "only the text tower" in caplog.text
    with pytest.raises(llmc.InputError, match="text only"):
        llmc.load(exported.path).generate([{"role": "user", "content": [{"type": "image"}]}])

    exported.edit_manifest(lambda manifest: manifest["model"].update(model_type="unheard_of"))
    assert "only the text tower is kept, so there is no vision input" in inspect(exported.path)
    # The first release recorded only the model type.
    exported.edit_manifest(lambda manifest: manifest["model"].pop("dropped_towers"))
    assert "text tower" not in inspect(exported.path)
    exported.edit_manifest(lambda manifest: manifest["model"].update(model_type="idefics3"))
    assert json.loads(inspect(exported.path, "--json"))["model"]["dropped_towers"] == ["vision"]
