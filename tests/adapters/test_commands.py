"""Adapters in recipes and on the command line."""

import json
import shutil

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

import llmc
from llmc.cli.main import main
from llmc.inputs.options import make_options
from tests.support.adapters import greedy_of, logits_of, save_adapter


def invoke(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def both_kinds(sources, tmp_path_factory):
    folder, (wide, narrow) = tmp_path_factory.mktemp("both") / "out", sources.adapters.values()
    flags = ["-p", "FP32", "--shapes", "8t48c,1t48c", "--adapter", f"legal={narrow}", "--merge-adapter", wide]
    assert "with the adapter legal: KL 0.0000" in invoke("export", sources.model, "-o", folder, *flags).output
    return folder


def test_inspect_shows_both_kinds(both_kinds):
    shown = invoke("inspect", both_kinds).stdout
    assert "wide-lora, merged into the weights: rank 2 to 7 on 12 matrices" in shown
    assert "legal, chosen at run time: rank 6 on 5 matrices (down_proj, lm_head, q_proj)" in shown
    listed = json.loads(invoke("inspect", both_kinds, "--json").stdout)["adapters"]
    assert [(entry["name"], entry["merged"]) for entry in listed] == [("wide-lora", True), ("legal", False)]
    assert llmc.load(both_kinds).adapters == ("legal",)


def test_verify_measures_each_adapter_against_its_own_source(sources, both_kinds):
    command = ["verify", both_kinds, "--windows", 1, "--window", 32]
    result = json.loads(invoke(*command, "--json").stdout)
    assert max(result["kl"], result["adapters"]["legal"]["kl"]) < 1e-6
    assert result["adapters"]["legal"]["perplexity"] != pytest.approx(result["perplexity"], rel=0.01)
    wrong = invoke(*command, "--adapter", f"legal={sources.adapters['wide']}", status=2)
    assert "is not the adapter legal" in wrong.stderr


def test_run_and_chat_take_a_name(sources, bundle):
    session, settings = llmc.load(bundle), ["--max-new-tokens", 4, "--temperature", 0, "--json"]
    prompt = session.encode([{"role": "user", "content": "hi"}])
    expected = session.tokenizer.decode(greedy_of(sources.peft["wide"], prompt, 4))
    assert json.loads(invoke("run", bundle.path, "hi", "--adapter", "wide", *settings).stdout)["text"] == expected
    chat = json.loads(invoke("chat", bundle.path, "--adapter", "wide", *settings, stdin="hi\n").stdout)
    assert chat["replies"][0]["text"] == expected
    assert "Choose from wide, narrow" in invoke("run", bundle.path, "hi", "--adapter", "x", status=2).stderr


@pytest.mark.parametrize("adapters", ["{a: one, b: ./two}", "[a=one, b=./two]", "[{a: one}, {b: two}]"])
def test_a_recipes_folders_are_relative_to_it(tmp_path, adapters):
    (tmp_path / "recipe.yaml").write_text(f"model: some/model\nadapters: {adapters}\nmerge-adapter: three\n")
    options = make_options(tmp_path / "recipe.yaml")
    assert options.adapters == {"a": tmp_path / "one", "b": tmp_path / "two"}
    assert options.merge_adapter == tmp_path / "three"


@pytest.mark.full
def test_an_older_pickled_adapter_is_read_too(sources, tmp_path):
    lora, ids = shutil.copytree(sources.adapters["wide"], tmp_path / "lora"), [5, 6, 7]
    torch.save(load_file(lora / "adapter_model.safetensors"), lora / "adapter_model.bin")
    (lora / "adapter_model.safetensors").unlink()
    session = llmc.load(sources.export(tmp_path / "out", adapters={"a": lora}), threads=1)
    np.testing.assert_allclose(session.logits(ids, adapter="a"), logits_of(sources.peft["wide"], ids), atol=2e-4)


@pytest.mark.full
@pytest.mark.parametrize("target", ["onnx", "openvino", "onnx-genai", "openvino-genai"])
def test_the_planned_size_counts_the_adapters(sources, tmp_path, target):
    lora = save_adapter(sources.model, tmp_path / "lora", r=32, target_modules="all-linear")
    options = {"targets": target, "adapters": {"a": lora}}
    [planned] = sources.export(None, dry_run=True, **options).targets
    [written] = sources.export(tmp_path / "out", **options).report["targets"]
    assert planned.size == pytest.approx(written["size"], rel=0.07)
