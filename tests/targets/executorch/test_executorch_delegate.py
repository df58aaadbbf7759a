"""`--delegate`, with XNNPACK's partitioner and with one for a backend that this runtime lacks."""

import json
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest

import llmc
from llmc.exporter.targets import open_targets
from llmc.inputs.options import make_options
from tests.support.executorch_files import calls, methods, without_workers
from tests.support.models import tiny_model

IDS = list(range(40, 51))
XNNPACK = "executorch.backends.xnnpack.partition.xnnpack_partitioner:XnnpackPartitioner"
# It takes the whole graph, as an NPU's would, and its "binary" lists what it was given.
NPU = """
    import json
    from pathlib import Path

    from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
    from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
    from executorch.exir.backend.utils import tag_constant_data

    class AbsentNpu(BackendDetails):
        @staticmethod
        def preprocess(program, specs):
            given = [
                (node.target.__name__, [str(arg) for arg in node.args[-4:]])
                for node in program.graph.nodes
                if node.op == "call_function"
            ]
            return PreprocessResult(json.dumps(given).encode())

    class Everything(Partitioner):
        def partition(self, program):
            for node in program.graph.nodes:
                if node.op == "call_function":
                    node.meta["delegation_tag"] = "all"
            tag_constant_data(program)
            return PartitionResult(program, {"all": DelegationSpec("AbsentNpu", [])})

    class Nothing(Partitioner):
        def partition(self, program):
            return PartitionResult(program, {})

    def everything(stage):
        Path(__file__).with_name(stage).touch()
        return [Everything()]

    def nothing():
        return Nothing()

    def a_number():
        return 3

    def broken():
        raise OSError("no SDK")

    def needs_a_chip(chip):
        return Everything()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1, tie_word_embeddings=True)


@pytest.fixture
def npu(tmp_path):
    (tmp_path / "npu.py").write_text(textwrap.dedent(NPU))
    return tmp_path / "npu.py"


def export(model, output, precision, **options):
    options = {"targets": ["executorch"], "shapes": "4t16c", "method": "rtn", "calibration_tokens": 256} | options
    with without_workers():
        return llmc.export(model, output=output, precision=precision, **options)


@pytest.mark.parametrize(
    "precision", ["A8W4", *(pytest.param(name, marks=pytest.mark.full) for name in ("A8W8", "FP16", "FP32"))]
)
def test_xnnpacks_partitioner_gives_the_built_in_result(model, tmp_path, precision):
    hooked = export(model, tmp_path / "hooked", precision, delegate=XNNPACK).path
    built_in = export(model, tmp_path / "built-in", precision, verify=False).path
    assert "XnnpackBackend" in calls(methods(hooked / "executorch/chunk0.pte")["chunk0_4t16c"])
    actual, expected = (llmc.load(bundle).logits(IDS) for bundle in (hooked, built_in))
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


def test_xnnpack_is_refused_for_int16_activations(model, tmp_path):
    with pytest.raises(llmc.UnsupportedError, match="no 16-bit integer activations"):
        export(model, tmp_path / "out", "A16W4", delegate=XNNPACK)


@pytest.mark.full
def test_an_npu_gets_int16_activations_and_per_channel_weights_and_is_only_compiled(model, npu, tmp_path):
    out = export(model, tmp_path / "out", "A16W4", delegate=f"{npu}:everything").path
    assert (tmp_path / "head0").exists()
    content = (out / "executorch/chunk0.pte").read_bytes()
    given = json.JSONDecoder().raw_decode(content[content.index(b'[["') :].decode(errors="replace"))[0]
    grids = {(name.split(".")[1], *args) for name, args in given if "quantize_per" in name}
    assert grids == {
        ("quantize_per_tensor", "0", "-32768", "32767", "torch.int16"),
        ("dequantize_per_tensor", "0", "-32768", "32767", "torch.int16"),
        ("dequantize_per_channel", "0", "-8", "7", "torch.int8"),
    }
    assert "no backend AbsentNpu. The files were only compiled." in (out / "report.json").read_text()
    with pytest.raises(llmc.UnsupportedError, match="no backend AbsentNpu"):
        llmc.load(out).logits(IDS)


@pytest.mark.parametrize(
    ("function", "precision", "message"),
    [
        ("absent", "A8W4", "could not be loaded: AttributeError"),
        ("needs_a_chip", "A8W4", "no required parameter but `stage`.*chip"),
        ("broken", "A8W4", "raised OSError: no SDK"),
        ("a_number", "A8W4", "returned 3. It must return an ExecuTorch Partitioner"),
        pytest.param("nothing", "A8W4", "left grouped 4-bit weights", marks=pytest.mark.full),
        pytest.param("nothing", "FP32", "took no part of chunk0_4t16c", marks=pytest.mark.full),
    ],
)
def test_a_bad_delegate_is_named(model, npu, tmp_path, function, precision, message):
    with pytest.raises(llmc.InputError, match=message):
        export(model, tmp_path / "out", precision, delegate=f"{npu}:{function}")
    assert not (tmp_path / "out").exists()


@pytest.mark.full
def test_a_worker_loads_the_delegate_from_its_file(model, npu, tmp_path):
    options = {"targets": ["executorch"], "precision": "FP32", "shapes": "1t16c", "delegate": f"{npu}:everything"}
    bundle = llmc.export(model, output=tmp_path / "out", **options)
    assert bundle.manifest.targets["executorch"].settings["backends"] == ["AbsentNpu"]


def test_a_delegate_is_keyed_by_its_helpers_and_watched(model, npu, tmp_path, monkeypatch):
    helpers = types.ModuleType("delegate_settings")
    monkeypatch.setitem(sys.modules, helpers.__name__, helpers)
    file = tmp_path / "with_settings.py"
    file.write_text(f"import delegate_settings\n{Path(npu).read_text()}")

    def target(chip):
        helpers.SETTINGS = {"chip": chip}
        return open_targets(make_options(model=model, targets="executorch", delegate=f"{file}:nothing"))[0]

    assert target("a").delegate == target("a").delegate != target("b").delegate
    assert target("a").input_files() == [file]
