import json
import shutil
from dataclasses import asdict
from pathlib import Path

import jsonschema
import pytest

import llmc
from llmc.runtime.engines import open_engine
from tests.support.families import family_model
from tests.support.runtime_bundles import export, greedy_ids
from tools import manifest_schema

RELEASED = Path(__file__).parents[1] / "compatibility" / "releases" / "ac87a0c"
SCHEMA = json.loads(manifest_schema.FILE.read_text())


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    return export(family_model(folder / "source", "gemma3"), folder, "8t64c,1t64c")


def released(name, folder):
    shutil.unpack_archive(RELEASED / f"{name}.zip", folder)
    return folder


def chunk(manifest):
    return manifest["targets"]["openvino"]["stages"][1]["interface"]


def test_the_shipped_schema_is_current():
    assert manifest_schema.schema() == SCHEMA, "run python -m tools.manifest_schema"


def test_a_written_manifest_fits_the_schema_and_a_wrong_one_does_not(windowed):
    manifest = json.loads((windowed.path / "manifest.json").read_text())
    jsonschema.validate(manifest, SCHEMA)
    chunk(manifest)["inputs"][0]["role"] = "other"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest, SCHEMA)


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASED.glob("*.zip")))
def test_a_migrated_manifest_fits_the_schema_and_keeps_all_that_it_said(name, tmp_path):
    old = json.loads((released(name, tmp_path) / "manifest.json").read_text())
    manifest = llmc.Bundle.open(tmp_path).manifest
    new = asdict(manifest)
    jsonschema.validate(new, SCHEMA)
    assert (manifest.format_version, manifest.migrated_from) == (2, 1)
    for stage, migrated in zip(new["targets"][name]["stages"], manifest.targets[name].stages, strict=True):
        stage["caches"] = [asdict(slot) for slot in migrated.caches]
    assert pruned(new, old) == old | {"format_version": 2}


def pruned(new, old):
    """`new` without the keys that `old` lacks."""
    if isinstance(old, dict):
        return {key: pruned(new[key], value) for key, value in old.items()}
    return [pruned(*pair) for pair in zip(new, old, strict=True)] if isinstance(old, list) else new


@pytest.mark.parametrize("name", ["onnx", "openvino", "onnx-genai", "openvino-genai"])
def test_a_released_bundle_saves_and_restores_a_session(name, tmp_path):
    first, second = (llmc.load(released(name, tmp_path / "bundle"), threads=1) for _ in range(2))
    expected = greedy_ids(first, list(range(20)), 5)
    first.save(tmp_path / "saved")
    second.restore(tmp_path / "saved")
    assert second.decoder.cached_tokens == 24
    assert greedy_ids(second, list(range(20)), 5) == expected


def test_a_damaged_manifest_of_format_1_is_named_as_such(tmp_path):
    file = released("onnx", tmp_path) / "manifest.json"
    file.write_text(file.read_text().replace('"index"', '"number"'))
    with pytest.raises(llmc.InputError, match="damaged: it is not a manifest of format 1"):
        llmc.load(tmp_path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda ports: ports["states"][0].update(capacity=5), "does not hold its window"),
        (lambda ports: ports["states"][0].update(shape=[4]), r"\[heads, size\]"),
        (lambda ports: ports["states"].pop(), "names no declared state"),
        (lambda ports: ports["outputs"].pop(0), "lacks its main input or output"),
    ],
)
def test_wrong_declarations_are_refused(windowed, tmp_path, edit, cause):
    copy = windowed.copy(tmp_path)
    copy.edit_manifest(lambda manifest: edit(chunk(manifest)))
    with pytest.raises(llmc.InputError, match=cause):
        llmc.load(copy.path)


@pytest.mark.parametrize("target", ["onnx", "openvino"])
def test_the_declared_ports_and_states_are_the_graphs_own(windowed, target):
    engine = open_engine(llmc.Bundle.open(windowed.path), target, 1)
    for stage in engine.target.stages:
        for graph in stage.graphs:
            inputs = engine.load(graph, "cpu").inputs
            assert inputs.keys() == {port.name for port in stage.interface.inputs}
            for state in stage.interface.states:
                port = inputs[stage.interface.name("state_in", state)]
                assert (port.shape, port.dtype) == (state.tensor_shape(graph.cache), state.dtype)


def test_a_ports_name_means_nothing_to_the_runtime(windowed, tmp_path):
    """Each name is swapped for one that used to mean something else, in the graphs and in the manifest."""
    copy = windowed.copy(tmp_path)
    swaps = {"past_key_": "new_value_", "new_value_": "past_key_", "mask_6": "mask_2", "hidden_out": "ids_1"}
    for file in [*copy.path.glob("openvino/[ceh]*.xml"), copy.path / "manifest.json"]:
        text = file.read_text()
        for number, old in enumerate(swaps):
            text = text.replace(f'"{old}', f'"\0{number}\0')
        for number, new in enumerate(swaps.values()):
            text = text.replace(f"\0{number}\0", new)
        file.write_text(text)
    for file in copy.path.glob("openvino/*.xml"):
        copy.replace_file(f"openvino/{file.name}", file.read_text())
    copy.assert_logits(llmc.load(copy.path, target="openvino", static=True), list(range(40)))
