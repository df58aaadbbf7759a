"""`--soc`, in a real second interpreter. MediaTek's SDK is not public, so other code stands in for its two packages.

LLMC_TEST_PYTHON310 names a Python 3.10 that has torch and executorch.
"""

import json
import os
import shlex
import sys
import textwrap

import numpy as np
import pytest

import llmc
from tests.support.executorch_files import calls, deserialize_pte_binary, methods
from tests.support.mediatek_exports import export
from tests.support.mediatek_runner import Runner, mean_kl
from tests.support.models import reference_logits, tiny_model
from tests.support.programs import random_ids

PYTHON = os.environ.get("LLMC_TEST_PYTHON310")
needs_python = pytest.mark.skipif(not PYTHON, reason="set LLMC_TEST_PYTHON310 to a Python 3.10 with executorch")
OPTIONS = {"precision": "A16W8", "socs": "mt6991"}

# ExecuTorch's own MediaTek partitioner and backend run on these. The "binary" describes the graph that they were given.
RECORDING_SDK = {
    "mtk_converter/__init__.py": """
        import json

        class PyTorchV2Converter:
            @classmethod
            def from_exported_program(cls, program):
                converter = cls()
                converter.program = program
                return converter

            def convert_to_mlir(self):
                ops = {node.target.__name__ for node in self.program.graph.nodes if node.op == "call_function"}
                tensors = [*self.program.state_dict.values(), *self.program.constants.values()]
                return json.dumps({"ops": sorted(ops), "largest": max(float(item.abs().max()) for item in tensors)})
    """,
    "mtk_converter/python/converters/pytorch/importer_v2.py": """
        def is_fx_node_supported(node):
            return True
    """,
    "mtk_neuron.py": """
        import json

        def compile(graph, options):
            return json.dumps(json.loads(graph) | {"options": options}).encode()

        def extract_shared_data(models, options):
            return f"shared by {len(models)}".encode(), list(models)
    """,
}
# The files of this partitioner run here. It takes the softmax of each layer, and leaves the rest.
OTHER_PARTITIONER = {
    "sitecustomize.py": """
        import sys, types

        from executorch.backends.xnnpack.partition.config import SoftmaxConfig
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        backend = sys.modules["executorch.backends.mediatek"] = types.ModuleType("executorch.backends.mediatek")
        backend.NeuropilotPartitioner = lambda specs: XnnpackPartitioner(configs=[SoftmaxConfig])
    """
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def install(folder, files, monkeypatch):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(folder))} exec {shlex.quote(PYTHON)} "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("LLMC_MTK_PYTHON", str(python))


@pytest.mark.parametrize(
    ("python", "message"),
    [
        ("", "needs MediaTek's SDK. Set LLMC_MTK_PYTHON"),
        ("/no/such/python", "is not a program"),
        pytest.param(sys.executable, "(?s)cannot load MediaTek's backend.*mtk_converter", marks=pytest.mark.full),
    ],
)
def test_a_missing_sdk_is_refused_before_the_model_is_opened(python, message, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_MTK_PYTHON", python)
    with pytest.raises(llmc.Error, match=message):
        export(tmp_path / "absent", tmp_path / "out", **OPTIONS)


def test_a_dry_run_needs_no_sdk(model, tmp_path, monkeypatch):
    monkeypatch.delenv("LLMC_MTK_PYTHON", raising=False)
    assert "mt6991" in export(model, tmp_path / "out", dry_run=True, **OPTIONS).targets[0].computes


@pytest.mark.full
@needs_python
def test_mediateks_backend_gets_whole_chunks_with_its_own_options(model, tmp_path, monkeypatch, caplog):
    install(tmp_path / "sdk", RECORDING_SDK, monkeypatch)
    options = {"shapes": "8t64c,1t64c", "chunks": 2, "method": "rtn", "calibration_tokens": 512}
    bundle = llmc.export(model, output=tmp_path / "out", targets="mediatek", **options | OPTIONS)
    assert bundle.manifest.versions["mediatek python"].startswith("3.10.")
    assert "only compiled, for mt6991" in caplog.text
    keys = []
    for number, path in enumerate(sorted((bundle.path / "mediatek").glob("*.pte"))):
        file = deserialize_pte_binary(path.read_bytes())
        [(key, entry)] = file.named_data.pte_data.items()
        assert file.named_data.buffers[entry.buffer_index] == b"shared by 2"
        assert methods(path).keys() == {f"chunk{number}_8t64c", f"chunk{number}_1t64c"}
        for plan in methods(path).values():
            assert calls(plan) == ["NeuropilotBackend"] and (len(plan.inputs), len(plan.outputs)) == (5, 3)
            assert all(plan.values[index].val.allocation_info is None for index in (*plan.inputs, *plan.outputs))
            specs = {spec.key: spec.value for spec in plan.delegates[0].compile_specs}
            assert (specs["ExtractSharedBlobKey"], specs["ImportForever"]) == (key.encode(), b"\x01")
            given = json.loads(file.program.backend_delegate_data[plan.delegates[0].processed.index].data[13:])
            assert {"--platform-config=mt6991", "--gno=LTS", "--gno-exp"} <= set(given["options"].split())
            assert given["largest"] < np.finfo(np.float16).max
            assert not [op for op in given["ops"] if "embedding" in op or "to_copy" in op or "dim_order" in op]
        keys.append(key)
    with pytest.raises(llmc.UnsupportedError, match=r"NeuropilotBackend.*export without --soc"):
        llmc.load(bundle).logits([1, 2])

    other = export(tiny_model(tmp_path / "other", seed=1, num_hidden_layers=1), tmp_path / "two", chunks=1, **OPTIONS)
    keys += deserialize_pte_binary((other.path / "mediatek/chunk0.pte").read_bytes()).named_data.pte_data
    assert len(set(keys)) == 3


@pytest.mark.full
@needs_python
def test_files_lowered_in_that_interpreter_give_the_models_logits(model, tmp_path, monkeypatch, caplog):
    install(tmp_path / "sdk", OTHER_PARTITIONER, monkeypatch)
    bundle, ids = export(model, tmp_path / "out", chunks=1, **OPTIONS), random_ids(30, vocabulary=290)
    assert "left these ops of chunk0.pte to the CPU" in caplog.text
    assert "XnnpackBackend" in calls(methods(bundle.path / "mediatek/chunk0.pte")["chunk0_1t64c"])
    runner = Runner(bundle.path / "mediatek")
    logits = np.vstack([runner.prefill(ids[:21]), *map(runner.decode, ids[21:])])
    assert mean_kl(reference_logits(model, ids), logits) < 0.002
