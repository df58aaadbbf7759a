"""No accelerator is assumed: a plug-in engine names the devices, and ONNX Runtime computes for all of them."""

import logging
from typing import ClassVar

import pytest

import llmc
from llmc.runtime.engines import onnx
from tests.support.runtime_bundles import random_ids


class RecordingEngine(onnx.ENGINE):
    present: ClassVar = {"cpu": "a processor", "npu": "a stand-in"}
    placed: ClassVar = {}

    def devices(self):
        return self.present

    def load(self, graph, device):
        self.placed[next(index for index, stage in enumerate(self.target.stages) if graph in stage.graphs)] = device
        return super().load(graph, "cpu")


@pytest.fixture
def plugged(llama, tmp_path, monkeypatch, caplog):
    package = tmp_path / "recording-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: recording\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        f"[llmc.engines]\nrecording = {__name__}:RecordingEngine\nunmet = absent_vendor.engine:Engine\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(RecordingEngine, "placed", {})
    caplog.set_level(logging.INFO, "llmc")
    copy = llama.copy(tmp_path)
    copy.edit_manifest(lambda manifest: manifest["targets"]["onnx"].update(engine="recording"))
    return copy


@pytest.mark.parametrize(
    ("offload", "expected"),
    [(None, "npu npu npu npu"), (0, "cpu cpu cpu cpu"), (1, "cpu npu cpu cpu"), (2, "cpu npu npu cpu")],
)
def test_the_first_chunks_go_on_the_device(plugged, caplog, offload, expected):
    plugged.assert_logits(llmc.load(plugged.path, device="npu", offload=offload), random_ids(11))
    assert list(RecordingEngine.placed.values()) == expected.split()
    assert "a stand-in" in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "gpu"}, r"no gpu.*Present: cpu \(a processor\), npu \(a stand-in\)"),
        ({"device": "npu", "offload": 3}, "has 2"),
        ({"offload": 1}, "--device"),
        ({"threads": 0}, "threads"),
    ],
)
def test_a_placement_that_cannot_be_met_is_refused(plugged, options, cause):
    with pytest.raises(llmc.InputError, match=cause):
        llmc.load(plugged.path, **options)


def test_a_target_without_a_cpu_uses_what_it_has_and_says_so(plugged, monkeypatch, caplog):
    monkeypatch.setattr(RecordingEngine, "present", {"npu": "an emulator"})
    assert llmc.load(plugged.path).device == "npu"
    assert "an emulator" in caplog.text
    with pytest.raises(llmc.InputError, match="no cpu"):
        llmc.load(plugged.path, device="cpu")


def test_a_missing_vendor_package_gives_an_install_hint(plugged):
    plugged.edit_manifest(lambda manifest: manifest["targets"]["onnx"].update(engine="unmet"))
    with pytest.raises(llmc.UnsupportedError, match="pip install absent-vendor"):
        llmc.load(plugged.path)


def test_the_real_engines_list_their_devices(llama, way):
    with pytest.raises(llmc.InputError, match=r"no tpu.*Present: .*cpu"):
        llmc.load(llama.path, device="tpu", **way)
