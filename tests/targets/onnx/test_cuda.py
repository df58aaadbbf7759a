"""The graphs for CUDA, run on the CPU provider. No test here has a GPU."""

from itertools import cycle

import numpy as np
import onnx
import pytest

import llmc
from llmc.runtime.engines import onnx_gpu
from tests.support import half_device
from tests.support.families import FAMILIES, family_model
from tests.support.models import reference_logits
from tests.support.programs import divergence, random_ids

IDS = random_ids(26, vocabulary=298)
OPTIONS = {"socs": ["cuda"], "precision": "A16W8", "method": "rtn", "shapes": "8t32c,1t32c", "calibration_tokens": 512}
full = pytest.mark.full


def export(model, folder, **options):
    return llmc.export(model, output=folder / "bundle", **OPTIONS | options)


def take_for_gpu(monkeypatch, provider, memory=""):
    for name in list(onnx_gpu.GPU_PROVIDERS):
        monkeypatch.delitem(onnx_gpu.GPU_PROVIDERS, name)
    monkeypatch.setitem(onnx_gpu.GPU_PROVIDERS, provider, memory)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("model"), "qwen2")


@pytest.fixture(scope="module")
def bundle(model, tmp_path_factory):
    return export(model, tmp_path_factory.mktemp("cuda"), chunks=2)


@pytest.mark.parametrize("static", [False, True])
def test_it_matches_transformers(model, bundle, static):
    assert divergence(reference_logits(model, IDS), llmc.load(bundle, static=static).logits(IDS)) < 0.002
    assert "not on a GPU" in bundle.report["verification"]["targets"]["onnx"]["note"]


def test_attention_and_products_are_within_the_providers_limits(bundle):
    for file in bundle.path.glob("onnx/*.onnx"):
        graph = onnx.load(file, load_external_data=False).graph
        types = {item.name: item.type.tensor_type.elem_type for item in graph.input}
        types |= {item.name: item.data_type for item in graph.initializer}
        made_from = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Expand"}
        for node in graph.node:
            attrs = {item.name: item.i for item in node.attribute}
            if node.op_type == "GroupQueryAttention":
                assert types[node.input[3]] == onnx.TensorProto.FLOAT16 and not any(node.input[10:11])
            if node.op_type == "MatMulNBits":
                assert types[made_from.get(node.input[2], node.input[2])] == onnx.TensorProto.FLOAT16
                assert attrs["block_size"] in (16, 32, 64, 128) and len(node.input) == 3


def test_the_gpus_path_keeps_its_cache_and_goes_back(bundle, monkeypatch, tmp_path):
    """The CPU provider and its memory stand in for CUDA's."""
    take_for_gpu(monkeypatch, onnx_gpu.CPU, "cpu")
    session, on_cpu = llmc.load(bundle, device="gpu"), llmc.load(bundle)
    assert not session.static and llmc.load(bundle, device="gpu", offload=1).static
    for prompt in (IDS[:20], IDS[:9] + IDS[12:15]):
        replies = (item.generate(prompt, 6, temperature=0, stop_ids=[]) for item in (session, on_cpu))
        np.testing.assert_array_equal(*([piece.id for piece in reply] for reply in replies))
    with pytest.raises(llmc.UnsupportedError, match="--static"):
        session.save(tmp_path / "saved")
    last = llmc.verify(llmc.pack(bundle, tmp_path / "packed", soc="cuda"), self_test=True, device="gpu")["graphs"][-1]
    assert (last["shape"], last["device"]) == ("flexible", "gpu")


def test_ops_that_a_provider_leaves_on_the_cpu_are_refused_or_named(bundle, monkeypatch, caplog):
    """Azure's provider has no kernels and opens no connection, so ONNX Runtime gives every op to the CPU."""
    take_for_gpu(monkeypatch, "AzureExecutionProvider")
    with pytest.raises(llmc.UnsupportedError, match=r"leave GroupQueryAttention, MatMulNBits of chunk0_\w+\.onnx"):
        llmc.load(bundle, device="gpu").logits(IDS)
    assert "leaves Mul, Sub on the CPU" in caplog.text


def test_a_provider_that_does_not_start_is_refused(bundle, monkeypatch):
    take_for_gpu(monkeypatch, "WebGpuExecutionProvider")
    monkeypatch.setattr(onnx_gpu.onnxruntime, "get_available_providers", lambda: ["WebGpuExecutionProvider"])
    with pytest.raises(llmc.UnsupportedError, match="did not start"), pytest.warns(UserWarning):
        llmc.load(bundle, device="gpu").logits(IDS)


def test_directml_is_no_gpu(bundle, monkeypatch):
    monkeypatch.setattr(onnx_gpu.onnxruntime, "get_available_providers", lambda: ["DmlExecutionProvider"])
    with pytest.raises(llmc.UnsupportedError, match="no gpu device"):
        llmc.load(bundle, device="gpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "A8W4"}, "Use -p A16W4"),
        ({"cache_precision": "int8"}, "KV cache in fp16"),
        ({"precision": "A16W4", "group_size": 256}, "one of: "),
        ({"targets": ["onnx-genai"]}, "--soc goes with -t onnx"),
    ],
)
def test_what_the_provider_lacks_is_refused(model, tmp_path, options, message):
    with pytest.raises(llmc.InputError, match=message):
        export(model, tmp_path, **options)


@pytest.mark.parametrize(
    "change",
    [half_device.huge_residual, pytest.param(half_device.huge_embedding, marks=full)],
    ids=lambda f: f.__name__,
)
def test_values_beyond_float16_are_rescaled(change, tmp_path):
    model = half_device.altered(tmp_path, change)
    assert divergence(reference_logits(model, IDS), llmc.load(export(model, tmp_path)).logits(IDS)) < 0.003


@full
@pytest.mark.parametrize(("family", "precision"), list(zip(FAMILIES, cycle(["FP16", "A16W8", "A16W4"]))))
def test_each_family_passes_the_closing_check_and_the_self_test(family, precision, tmp_path):
    bundle = export(family_model(tmp_path / "model", family), tmp_path, precision=precision)
    assert bundle.report["verification"]["targets"]["onnx"]["flexible"]["error"] < 0.01
    assert llmc.verify(bundle, self_test=True)["passed"]
