"""Adapters of either kind on other families, precisions and targets, against peft."""

from contextlib import nullcontext

import numpy as np
import pytest

import llmc
from llmc.errors import InputError, QualityError, UnsupportedError
from tests.support import mediatek_exports
from tests.support.adapters import logits_of, peft_model, save_adapter
from tests.support.executorch_files import without_workers
from tests.support.families import family_model
from tests.support.half_device import altered, huge_residual
from tests.support.quantized_checkpoints import Integers, quantized_model
from tests.support.runtime_bundles import random_ids

IDS = random_ids(21)
SMALL = {"precision": "FP32", "shapes": "8t32c,1t32c", "chunks": 1}
SWITCHING = ["onnx", "openvino", "onnx-genai", "openvino-genai"]
full = pytest.mark.full


def error(bundle, expected, adapter=None, **placement):
    with llmc.load(bundle, threads=1, **placement) as session:
        return np.linalg.norm(session.logits(IDS, adapter=adapter) - expected) / np.linalg.norm(expected)


def hashes(bundle):
    """Of the weight files. That of `openvino-genai` also holds its graph's constants, which adapters change."""
    files = {name: file for name, file in bundle.manifest.files.items() if not name.startswith("openvino-genai")}
    return {name: file.sha256 for name, file in files.items() if name.endswith((".bin", ".data"))}


def with_most_full(default, *others):
    return [default, *(pytest.param(other, marks=full) for other in others)]


@pytest.mark.parametrize(
    "family", with_most_full("gpt2", "phi3", "phi", "qwen2", "qwen3", "gemma3", "gpt_neox", "bloom", "lfm2", "qwen3_5")
)
def test_all_linear_layers_of_a_family(tmp_path, family):
    model = family_model(tmp_path / "model", family)
    lora = save_adapter(model, tmp_path / "lora", target_modules="all-linear")
    expected = logits_of(peft_model(model, lora), IDS)
    targets = SWITCHING[:1] if family == "gpt2" else SWITCHING
    chosen = llmc.export(model, output=tmp_path / "chosen", adapters={"a": lora}, targets=targets, rotate=True, **SMALL)
    assert max(error(chosen, expected, "a", target=target) for target in targets) < 1e-4
    merged = llmc.export(model, output=tmp_path / "merged", merge_adapter=lora, verify=False, **SMALL)
    assert error(merged, expected) < 1e-4


@full
def test_the_attention_of_a_mixture_is_adapted_and_its_experts_are_refused(tmp_path):
    model = family_model(tmp_path / "model", "granitemoe")
    lora = save_adapter(model, tmp_path / "lora", target_modules=["q_proj", "v_proj", "o_proj"])
    bundle = llmc.export(model, output=tmp_path / "out", adapters={"a": lora}, rotate=True, **SMALL)
    assert error(bundle, logits_of(peft_model(model, lora), IDS), "a") < 1e-4
    experts = save_adapter(model, tmp_path / "experts", target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(UnsupportedError, match="experts"):
        llmc.export(model, merge_adapter=experts, dry_run=True)


@pytest.mark.parametrize(
    "options",
    with_most_full(
        {"precision": "A8W4", "method": "gptq"},
        {"precision": "A16W4", "method": "gptq", "group_size": "channel", "targets": SWITCHING[:2]},
        {"precision": "A8W4", "method": "rtn", "rotate": True, "targets": SWITCHING},
        {"precision": "A16W4", "method": "rtn", "group_size": 128, "targets": SWITCHING},
        {"precision": "A16W8", "socs": "cuda"},
        {"precision": "FP16", "cache_precision": "int8"},
    ),
    ids=str,
)
def test_one_quantized_base_serves_every_adapter(sources, tmp_path, options):
    options |= {"calibration_tokens": 256, "calibration_window": 32}
    bundle = sources.export(tmp_path / "with", verify=True, **options)
    for target, checked in bundle.report["verification"]["targets"].items():
        assert checked["adapters"].keys() == sources.adapters.keys()
        placement = {"target": target, "device": "cpu"}
        for name in sources.adapters:
            expected = logits_of(sources.peft[name], IDS)
            assert error(bundle, expected, name, **placement) < 0.6 * error(bundle, expected, **placement)
    if "method" in options:
        plain = sources.export(tmp_path / "without", adapters={}, **options)
        assert hashes(plain) == hashes(bundle) != {}


@full
def test_another_adapter_under_the_same_name_reuses_no_stale_work(sources, tmp_path):
    for name, folder in sources.adapters.items():
        bundle = sources.export(tmp_path / name, adapters={"a": folder})
        assert error(bundle, logits_of(sources.peft[name], IDS), "a") < 1e-4


@full
def test_a_checkpoints_own_integers_take_an_adapter_but_no_merge(tmp_path):
    model = quantized_model(tmp_path, Integers("gptq", act_order=True))
    lora = save_adapter(model.twin, tmp_path / "lora", target_modules="all-linear")
    expected = logits_of(peft_model(model.twin, lora), IDS)
    bundle = llmc.export(model.folder, output=tmp_path / "out", adapters={"a": lora}, targets=SWITCHING, **SMALL)
    assert max(error(bundle, expected, "a", target=target) for target in SWITCHING) < 1e-3
    with pytest.raises(InputError, match=r"--merge-adapter would change the integers.*--requantize"):
        llmc.export(model.folder, merge_adapter=lora, dry_run=True)
    merged = llmc.export(model.folder, output=tmp_path / "merged", merge_adapter=lora, requantize=True, **SMALL)
    assert error(merged, expected) < 1e-3


@full
def test_values_that_are_scaled_down_for_float16_keep_their_adapter(tmp_path):
    model = altered(tmp_path / "model", huge_residual)
    lora = save_adapter(model, tmp_path / "lora", spread=0.12, target_modules="all-linear")
    options = SMALL | {"precision": "FP16", "socs": "cuda", "calibration_tokens": 256}
    bundle = llmc.export(model, output=tmp_path / "out", adapters={"a": lora}, **options)
    assert error(bundle, logits_of(peft_model(model, lora), IDS), "a", device="cpu") < 0.02


def test_an_embeddings_adapter_is_merged_under_one_that_is_switched(sources, tmp_path):
    lora = save_adapter(sources.model, tmp_path / "lora", spread=0.2, target_modules=["embed_tokens"])
    with pytest.raises(UnsupportedError, match=r"embed_tokens.*--merge-adapter"):
        sources.export(None, adapters={"a": lora}, dry_run=True)
    bundle = sources.export(tmp_path / "out", merge_adapter=lora, adapters={"wide": sources.adapters["wide"]})
    both = peft_model(sources.model, lora)
    assert error(bundle, logits_of(both, IDS)) < 1e-4
    both.load_adapter(sources.adapters["wide"], "wide")
    both.base_model.set_adapter(["default", "wide"])
    assert error(bundle, logits_of(both, IDS), "wide") < 1e-4


@full
@pytest.mark.parametrize("target", [*SWITCHING, "executorch", "executorch-llm", "mediatek", "qnn", "qnn-genai"])
def test_every_target_takes_a_merged_adapter(sources, tmp_path, target):
    in_integers = target.startswith("qnn")
    options = SMALL | {"merge_adapter": sources.adapters["wide"], "output": tmp_path / "out", "shapes": "8t64c,1t64c"}
    options |= {"precision": "A16W8", "calibration_tokens": 512} if in_integers else {}
    if target == "mediatek":
        bundle = mediatek_exports.export(sources.model, **options)
    else:
        with without_workers() if target == "executorch" else nullcontext():
            bundle = llmc.export(sources.model, targets=target, **options)
    assert error(bundle, logits_of(sources.peft["wide"], IDS)) < (0.1 if in_integers else 1e-3)
    assert error(bundle, logits_of(sources.peft[None], IDS)) > 0.3


class Rebuilds(llmc.Pass):
    def rewrite(self, node):
        if node.matches("linear", "*.down_proj"):
            return llmc.Node("linear", node.inputs, weights=node.weights, module=node.module, layer=node.layer)
        return None


class MovesAScale(llmc.Pass):
    def rewrite(self, node):
        if not node.matches("linear", "*.down_proj"):
            return None
        doubled = node.beside("add", *node.inputs, *node.inputs)
        return node.replace(inputs=(doubled,)).with_weights(weight=llmc.MappedWeight(lambda w: w / 2, node.weight))


def test_a_pass_that_forgets_the_adapters_stops_the_export(sources, tmp_path):
    with pytest.raises(UnsupportedError, match=r"dropped the adapters of .*down_proj"):
        sources.export(None, passes=[Rebuilds()], dry_run=True)
    with pytest.raises(QualityError, match=r"Wrong adapter.*with_factors"):
        sources.export(tmp_path / "out", passes=[MovesAScale()], verify=True)
