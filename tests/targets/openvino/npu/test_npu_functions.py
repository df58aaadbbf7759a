"""Layers folded into functions, run in the CPU mode of OpenVINO's NPU plugin. No compiler is needed."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import llmc
from llmc.cli.main import main
from llmc.runtime.decoders import StaticDecoder
from llmc.runtime.engines import open_engine
from llmc.runtime.engines.openvino import EMULATE_NPU, openvino
from llmc.runtime.session import Session
from llmc.targets.openvino.npu import chips
from tests.support.half_device import skip_the_compiler
from tests.support.models import tiny_model
from tests.support.openvino_graphs import CpuAsNpu
from tools.model_table import save_tiny_model

IDS = np.random.default_rng(0).integers(0, 298, 27).tolist()
OPTIONS = {"targets": ["openvino"], "socs": ["npu4000"], "method": "rtn", "calibration": "none", "verify": False}
OPTIONS |= {"shapes": "8t16c,1t16c,8t32c,1t32c", "precision": "A16W4"}
TEXT = {"calibration": "general", "calibration_tokens": 1100, "calibration_window": 32}


@pytest.fixture(scope="module", autouse=True)
def emulated():
    with pytest.MonkeyPatch.context() as patch:
        skip_the_compiler(patch)
        patch.setenv(EMULATE_NPU, "1")
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    options = {"socs": ["npu3720", "npu4000"], "group_size": 32, "chunks": 2, "verify": True}
    return llmc.export(model, output=tmp_path_factory.mktemp("folded") / "out", **OPTIONS | options)


def logits(session):
    """Returns the logits of a prompt and of single steps after it, across both cache sizes."""
    return np.concatenate([session.logits(IDS[:end])[-1:] for end in (11, 12, 13, 26, 27)])


def assert_matches_the_cpu(session, bundle, limit=0.005):
    actual, expected = logits(session), logits(llmc.load(bundle, threads=1))
    assert np.linalg.norm(actual - expected) < limit * np.linalg.norm(expected)


def layer_functions(bundle):
    return sorted(name for name in bundle.manifest.targets["openvino"].functions if name.startswith("layer"))


def test_all_layers_call_one_function_in_each_shape_and_it_holds_no_weights(bundle):
    assert layer_functions(bundle) == ["layer0_1t16c", "layer0_1t32c", "layer0_8t16c", "layer0_8t32c"]
    for function in bundle.manifest.targets["openvino"].functions.values():
        assert bundle.manifest.files[function.constants].size < 1000
    inputs = openvino.Core().read_model(bundle.path / "openvino/functions/layer0_8t32c.xml").inputs
    assert sum(port.element_type == openvino.Type.i4 for port in inputs) == 7
    assert_matches_the_cpu(llmc.load(bundle, device="npu", threads=1), bundle)
    assert_matches_the_cpu(llmc.load(bundle, device="npu", threads=1, offload=1), bundle)


@pytest.mark.parametrize(
    ("family", "config", "options", "kinds"),
    [
        ("gemma2", {"sliding_window": 6, "num_hidden_layers": 4}, {}, 2),
        ("llama", {"tie_word_embeddings": True, "initializer_range": 1.0}, {"rotate": True}, 1),
        pytest.param("gpt2", {}, {"precision": "A16W8"}, 1, marks=pytest.mark.full),
        pytest.param("qwen3", {"intermediate_size": 172}, {"precision": "FP16"}, 1, marks=pytest.mark.full),
        pytest.param("llama", {}, {"cache_precision": "int8", **TEXT}, 1, marks=pytest.mark.full),
    ],
)
def test_each_kind_of_layer_gets_its_own_function(tmp_path, family, config, options, kinds):
    model = tiny_model(tmp_path / "model", family, **config)
    bundle = llmc.export(model, output=tmp_path / "out", **OPTIONS | options)
    assert len({name.partition("_")[0] for name in layer_functions(bundle)}) == kinds
    limit = 0.05 if "cache_precision" in options else 0.005
    assert_matches_the_cpu(llmc.load(bundle, device="npu", threads=1), bundle, limit)


@pytest.mark.full
@pytest.mark.parametrize("family", ["gemma4", "gemma3n_text", "bloom"])
@pytest.mark.parametrize("chunks", [1, 2])
def test_shared_caches_per_layer_inputs_and_alibi_pass_the_closing_check(tmp_path, family, chunks):
    save_tiny_model(family, tmp_path / "model")
    options = {"precision": "FP16", "shapes": "8t32c,1t32c", "chunks": chunks, "verify": True}
    bundle = llmc.export(tmp_path / "model", output=tmp_path / "out", **OPTIONS | options)
    assert bundle.report["verification"]["targets"]["openvino"]["kl"] < 1e-3


@pytest.mark.parametrize("has_blobs", [True, False])
def test_on_a_chip_each_function_and_weight_loads_once_and_the_cache_is_the_drivers_memory(bundle, tmp_path, has_blobs):
    copy = llmc.pack(bundle, tmp_path / "packed", soc="npu4000" if has_blobs else "none")
    engine, functions = open_engine(copy, "openvino", 1), copy.manifest.targets["openvino"].functions
    engine._core, engine._emulates_npu = CpuAsNpu(), False
    for function in functions.values():
        for file in function.compiled.values():
            compiled = CpuAsNpu().compile_model(engine._read_source(function), "NPU", {})
            (copy.path / file).write_bytes(compiled.export_model().getvalue())
    devices = ["npu" if stage.role == "chunk" else "cpu" for stage in engine.target.stages]
    session, core = Session(copy, "openvino", "npu", StaticDecoder(engine, devices)), engine._core
    session.logits(IDS[:9])  # a step of 8 tokens, and a step of 1
    others = 3  # the embedding's and the head's graphs, on the CPU
    assert core.imported + core.compiled <= 4 + others + 1 and core.imported == (4 if has_blobs else 0)
    graphs = [graph for runner in session.decoder._runners[1:3] for graph in runner._graphs.values()]
    offsets = {offset for graph in graphs for call in graph._file.calls for offset in call.offsets}
    assert len(graphs) == 4 and len(core.allocated) == len(offsets) + len(engine.target.static_states)
    for graph in graphs:
        for item in graph._loaded._requests:
            for name in (name for name in item.ports if name.startswith("state_in")):
                bound = item.request.get_tensor(name).data
                assert any(np.shares_memory(bound, tensor.data) for tensor in core.allocated)
    assert_matches_the_cpu(session, bundle)


def test_packing_keeps_one_chips_blobs_and_inspect_names_it(bundle, tmp_path):
    packed = llmc.pack(bundle, tmp_path / "packed", soc="npu4000")
    blobs = list(packed.path.rglob("*.blob"))
    assert {file.parent.name for file in blobs} == {"npu4000"}
    assert len(blobs) == len(packed.manifest.targets["openvino"].functions)
    assert "Compiled for npu4000\n" in CliRunner().invoke(main, ["inspect", str(packed)]).output
    assert "Compiled for npu3720, npu4000\n" in CliRunner().invoke(main, ["inspect", str(bundle)]).output
    assert llmc.verify(packed, self_test=True, device="npu", threads=1)["passed"]


@pytest.mark.parametrize("part", ["weights", "blob"])
def test_the_self_test_names_the_chunk_that_is_corrupted(bundle, tmp_path, part):
    copy, entry = shutil.copytree(bundle, tmp_path / "copy"), bundle.manifest.targets["openvino"]
    layer, _, final = entry.stages[2].graphs[0].calls
    if part == "blob":
        name, offset = entry.functions[final.function].compiled["npu4000"], 0
    else:
        grouped = [weight.stored for weight in entry.functions[layer.function].weights].index("by_row")
        name, offset = entry.settings["weights"], layer.offsets[grouped]
    data = np.fromfile(copy / name, np.uint8)
    data[offset : offset + 2048] ^= 0x55
    data.tofile(copy / name)
    result = CliRunner().invoke(main, ["verify", str(copy), "--self-test", "--device", "npu"])
    failures = result.output.partition("The self-test failed.")[2]
    assert result.exit_code == 3 and "chunk1 (layers 2 to 3" in failures and "chunk0" not in failures


@pytest.mark.parametrize("change", [{"function": "absent"}, {"offsets": [0]}])
def test_a_call_that_does_not_match_its_function_is_refused(bundle, tmp_path, change):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["targets"]["openvino"]["stages"][1]["graphs"][0]["calls"][0] |= change
    (copy / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(llmc.InputError, match=r"absent, which it does not list|an offset for each weight"):
        llmc.load(copy)


def test_max_size_gives_every_layer_the_same_formats(model, tmp_path):
    options = OPTIONS | TEXT | {"shapes": "1t32c"}
    limit = llmc.export(model, dry_run=True, **options).bundle_bytes + 20_000
    bundle = llmc.export(model, output=tmp_path / "out", max_size=limit, **options)
    assert layer_functions(bundle) == ["layer0_1t32c"]
    inputs = openvino.Core().read_model(bundle.path / "openvino/functions/layer0_1t32c.xml").inputs
    assert {"i4", "i8"} <= {port.element_type.get_type_name() for port in inputs}


def test_a_large_models_check_emulates_each_function_once_and_says_so(model, tmp_path, monkeypatch):
    monkeypatch.setattr(chips, "_EMULATED_WEIGHTS", 0)
    options = {"chunks": 4, "shapes": "8t32c", "verify": True}
    bundle = llmc.export(model, output=tmp_path / "out", **OPTIONS | options)
    assert "2 of 6 stages ran as portable graphs" in json.dumps(bundle.report)


@pytest.mark.full
def test_a_refined_model_keeps_its_rotations_in_the_functions(model, tmp_path):
    options = OPTIONS | TEXT | {"method": "gptq", "refine": True, "group_size": "channel", "verify": True}
    bundle = llmc.export(model, output=tmp_path / "out", **options)
    assert bundle.report["verification"]["targets"]["openvino"]["kl"] < 0.2
