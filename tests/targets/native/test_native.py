"""The `native` target against transformers, and what it does with a missing library or a damaged file."""

import json
import shutil

import numpy as np
import pytest

import llmc
from llmc.compiler.interpreter import run_graph
from llmc.compiler.ir import Graph, Node
from llmc.compiler.weights import Grid, RoundedWeight
from llmc.runtime.engines.native import library
from llmc.targets.native import format
from llmc.targets.native.model_file import ModelFile, Settings
from llmc.verification.artifact import run_whole
from tests.support.families import FAMILIES, HYBRIDS, MIXTURES, family_model
from tests.support.models import reference_logits, tiny_model
from tests.support.native_builds import model_file
from tests.support.op_suite import IDS, Setup, attention, embedded, lower, op, open_target, weight
from tests.support.runtime_bundles import random_ids

BY_DEFAULT = ("gemma3", "gpt_oss", "qwen3_5", "mamba")


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=() if name in BY_DEFAULT else pytest.mark.full)
        for name in FAMILIES | MIXTURES | HYBRIDS
    ],
)
def test_logits_match_transformers(tmp_path, family):
    source, ids = family_model(tmp_path / "model", family, max_position_embeddings=320), random_ids(300)
    bundle = llmc.export(source, output=tmp_path / "out", targets="native", precision="FP32", shapes="70t320c")
    assert bundle.report["verification"]["targets"]["native"]["ran"]
    np.testing.assert_allclose(llmc.load(bundle, threads=2).logits(ids), reference_logits(source, ids), atol=2e-4)


class WithZeroPoints(RoundedWeight):
    def read_zero_points(self, start, stop):
        return self.read_quantized(start, stop).integers[:, : self.grid.groups(self.shape[1])]


@pytest.mark.parametrize(("precision", "limit"), [("A8W8", 0.03), ("A16W8", 2e-4)])
def test_every_grid_is_read_as_the_interpreter_reads_it(tmp_path, precision, limit):
    grids = [
        Grid(bits, size, zero_points=zeros)
        for bits in (4, 8)
        for size in (32, 64, 128, None)
        for zeros in (False, True)
    ]
    x = embedded()
    wide = op("concat", x, attention(x).reshaped((32,)), x, op("silu", x), axis=0)  # 176: every last group is short
    parts = [op("linear", wide, weights={"weight": WithZeroPoints(weight(37, 176), grid)}) for grid in grids]
    for grid in grids:
        table = WithZeroPoints(weight(40, 70), grid)
        parts.append(Node("embedding", x.inputs, weights={"weight": table}))
        parts.append(op("linear", parts[-1], weights={"weight": table}) if grid.bits == 4 else parts[-1])
    graph, engine = lower(tmp_path, open_target(Setup("native", precision, 0)), Graph(op("concat", *parts, axis=0)))
    found = np.concatenate([rows.numpy() for _, rows in run_whole(engine, [IDS], [(0, 10), (10, 11)], len(IDS))])
    ends = np.cumsum([part.size for part in parts])[:-1]
    for actual, expected in zip(*(np.split(y, ends, 1) for y in (found, run_graph(graph, IDS).numpy())), strict=True):
        assert np.abs(actual - expected).max() < max(limit, 1e-3) * np.abs(expected).max()


def test_equal_recurrent_nodes_advance_their_state_once(tmp_path):
    x, weights = embedded(), {"weight": weight(48, 3)}
    twins = Graph(op("concat", *(op("causal_conv", x, weights=weights) for _ in range(2)), axis=0))
    graph, engine = lower(tmp_path, open_target(Setup("native", "FP32", 0)), twins)
    found = np.concatenate([rows.numpy() for _, rows in run_whole(engine, [IDS], [(0, 10), (10, 11)], len(IDS))])
    np.testing.assert_allclose(found, run_graph(graph, IDS).numpy(), atol=1e-5)


def test_a_layer_is_eleven_ops_and_a_prompt_skips_the_last_ones(exported):
    data = model_file(exported("dense")).read_bytes()
    *_, states, programs, ops, _, _ = format.HEADER.unpack_from(data)
    first = format.HEADER.size + states * format.STATE.size + programs * format.PROGRAM.size
    found = [format.OP.unpack_from(data, first + number * format.OP_BYTES) for number in range(ops)]
    layer = "NORM LINEAR ROPE ROPE STORE ATTENTION LINEAR NORM LINEAR UNARY LINEAR"
    assert " ".join(format.Kind(fields[0]).name for fields in found) == f"LOOKUP {layer} {layer} NORM LINEAR"
    assert all(fields[2] for fields in found[-8:]) and not any(fields[2] for fields in found[:14])


def test_buffers_are_reused_and_the_logits_need_none():
    x = embedded()
    for _ in range(20):
        x = op("tanh", x)
    head = op("linear", x, weights={"weight": weight(500, x.size)})
    assert ModelFile(Graph(op("tanh", head)), Settings(8, 8, 1, 32, ())).width == 2 * x.size


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "has [0-9]+ bytes, and should have"),
        (lambda data: b"", "it is empty"),
        (lambda data: b"x" + data[1:], "not a model"),
        (lambda data: data[:8] + b"\x09" + data[9:], "format 9"),
        (lambda data: data[:400] + b"\xff" * 40 + data[440:], "op 0 does not fit its data. Copy or export it again"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(exported, tmp_path, damage, message):
    folder = shutil.copytree(exported("dense").path, tmp_path / "copy")
    file, manifest = folder / "native" / "model.llmc", json.loads((folder / "manifest.json").read_text())
    file.write_bytes(damage(file.read_bytes()))
    manifest["files"]["native/model.llmc"]["size"] = file.stat().st_size
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(llmc.InputError, match=message):
        llmc.load(folder, check_files=False)


def test_without_the_library_it_says_what_is_missing_and_other_targets_work(exported, tmp_path, monkeypatch):
    bundle, source = exported("dense"), tiny_model(tmp_path / "model")
    monkeypatch.setattr(library, "_FOLDER", tmp_path)
    options = {"output": tmp_path / "out", "precision": "FP32", "shapes": "1t8c", "force": True}
    for attempt in (lambda: llmc.load(bundle), lambda: llmc.export(source, targets="native", **options)):
        with pytest.raises(llmc.UnsupportedError, match=r"C library, which was not built.*GCC or Clang"):
            attempt()
    both = llmc.export(source, targets=["onnx", "native"], verify=False, **options)
    assert llmc.load(both, target="onnx").logits([1]).shape == (1, 320)


def test_an_unknown_kernel_set_is_refused(exported, monkeypatch):
    monkeypatch.setenv("LLMC_NATIVE_KERNELS", "avx3")
    with pytest.raises(llmc.InputError, match=r"LLMC_NATIVE_KERNELS is 'avx3'.*portable"):
        llmc.load(exported("dense"))
