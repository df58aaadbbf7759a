"""`--cache-precision` and `--context` on every target."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import llmc
from llmc.cli.main import main
from llmc.inputs.options import make_options
from llmc.shapes import Shape, shapes_for_context
from tests.support.families import family_model
from tests.support.models import reference_logits
from tests.support.programs import divergence
from tests.support.runtime_bundles import random_ids

IDS = random_ids(45)
# The least shows that the cache really is rounded.
ERRORS = {"fp16": (2e-5, 0.02), "int8": (2e-3, 0.5)}


@pytest.fixture(scope="module", params=["gemma3", "llama3"])
def source(request, tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("source"), request.param)


def export(source, folder, targets, cache_precision, precision="FP32"):
    calibration = {"calibration_tokens": 1024, "calibration_window": 48} if cache_precision == "int8" else {}
    options = {"precision": precision, "shapes": "8t48c,1t48c", "cache_precision": cache_precision, **calibration}
    return llmc.export(source, output=folder / "bundle", targets=targets, **options)


def assert_close(source, session, cache_precision, folder):
    expected, (least, most) = reference_logits(source, IDS), ERRORS[cache_precision]
    session.prefill(IDS[:30])
    session.save(folder / "saved")
    session.close()
    session.restore(folder / "saved")
    actual = np.concatenate([session.decoder.logits(IDS[:end], count) for end, count in ((31, 1), (45, 14))])
    assert least < np.abs(actual - expected[30:]).max() < most
    assert divergence(expected[30:], actual) < 0.003


@pytest.mark.parametrize("cache_precision", ERRORS)
def test_the_cpu_targets_hold_it(source, tmp_path, cache_precision):
    bundle = export(source, tmp_path, ["onnx", "openvino", "onnx-genai", "openvino-genai", "native"], cache_precision)
    for name, entry in bundle.manifest.targets.items():
        states = [*entry.static_states, *entry.interface.states]
        assert {state.dtype for state in states} == {{"fp16": "float16"}.get(cache_precision, "int8")}
        for static in (False, True) if entry.stages else (False,):
            assert_close(source, bundle.load(target=name, static=static, threads=1), cache_precision, tmp_path)

    import onnxruntime_genai

    model = onnxruntime_genai.Model(str(bundle.path / "onnx-genai"))
    generator = onnxruntime_genai.Generator(model, onnxruntime_genai.GeneratorParams(model))
    generator.append_tokens(IDS[:30])
    generator.append_tokens(IDS[30:31])
    assert divergence(reference_logits(source, IDS)[30], generator.get_logits().reshape(-1)) < 0.003


@pytest.mark.parametrize(
    ("precision", "cache_precision"),
    [
        ("FP32", "int8"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [("FP32", "fp16"), ("A16W8", "int8"), ("A8W8", "fp16")]
        ),
    ],
)
def test_executorch_holds_it(tmp_path, precision, cache_precision):
    source = family_model(tmp_path / "source", "gemma3")
    bundle = export(source, tmp_path, "executorch", cache_precision, precision)
    session = bundle.load(threads=1)
    assert_close(source, session, cache_precision if precision == "FP32" else "int8", tmp_path)
    graph = session.decoder.engine.load(bundle.manifest.targets["executorch"].stages[1].graphs[0], "cpu")
    assert graph.inputs["past_key_0"].dtype.itemsize == {"fp16": 2, "int8": 1}[cache_precision]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"targets": "qnn", "cache_precision": "fp16"}, "qnn cannot hold its KV cache in fp16. Use int8"),
        ({"targets": "openvino", "socs": "npu4000", "cache_precision": "fp32"}, "npu4000.*no cache precision fp32"),
        ({"cache_precision": "int8", "calibration": "none"}, "int8 KV cache needs calibration"),
        ({"cache_precision": "int4"}, "fp32, fp16, int8"),
        ({"context": 64, "shapes": "1t64c"}, "--context chooses the shapes"),
        ({"context": 2**21}, "from 2 to 1,048,576"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, options, cause):
    with pytest.raises(llmc.InputError, match=cause):
        llmc.export(family_model(tmp_path, "llama3"), dry_run=True, **options)


@pytest.mark.parametrize(
    ("context", "ladder", "expected"),
    [
        (8192, False, "256t8192c 1t8192c"),
        (100, True, "100t100c 1t100c"),
        (1500, True, "256t1500c 1t1500c"),
        (8192, True, "256t1024c 1t1024c 256t4096c 1t4096c 256t8192c 1t8192c"),
        (32768, True, "256t1024c 1t1024c 256t4096c 1t4096c 128t16384c 1t16384c 64t32768c 1t32768c"),
    ],
)
def test_a_context_stands_for_these_shapes(context, ladder, expected):
    assert shapes_for_context(context, ladder) == tuple(map(Shape.parse, expected.split()))


def test_a_flag_overrides_a_recipes_other_way_of_choosing_shapes(tmp_path):
    (tmp_path / "shapes.yaml").write_text("model: m\nshapes: [1t64c]\n")
    (tmp_path / "context.yaml").write_text("model: m\ncontext: 8k\n")
    assert make_options(tmp_path / "shapes.yaml", context=128).context == 128
    assert make_options(tmp_path / "context.yaml").context == 8192
    assert make_options(tmp_path / "context.yaml", shapes="1t64c").context is None


def test_a_short_chat_in_a_long_context_runs_only_the_smallest_graphs(tmp_path):
    source = family_model(tmp_path / "source", "llama3", max_position_embeddings=8192)
    assert llmc.export(source, precision="FP32", context=8192, dry_run=True).shapes == ["256t8192c", "1t8192c"]
    bundle = llmc.export(source, output=tmp_path / "bundle", targets="openvino", precision="FP32", context=8192)
    session = bundle.load(static=True, threads=1)
    engine, loaded = session.decoder.engine, set()
    load = engine.load
    engine.load = lambda graph, device: loaded.add(graph.cache) or load(graph, device)
    list(session.generate(IDS, 8, stop_ids=[]))
    assert loaded == {0, 1024}
    ids = random_ids(1100)
    np.testing.assert_allclose(session.decoder.logits(ids, 90), reference_logits(source, ids)[-90:], atol=3e-4)
    assert loaded == {0, 1024, 4096}


def test_the_plan_inspect_and_the_report_agree_on_the_state_and_the_memory_to_run(tmp_path):
    source = family_model(tmp_path / "source", "gemma3")
    options = {"targets": "openvino", "precision": "FP32", "context": 200, "cache_precision": "fp16", "verify": False}
    (planned,) = llmc.export(source, dry_run=True, **options).to_json()["targets"]
    bundle = llmc.export(source, output=tmp_path / "bundle", **options)
    shown = json.loads(CliRunner().invoke(main, ["inspect", str(bundle), "--json"]).stdout)["targets"]["openvino"]
    for figures in (shown, bundle.report["targets"][0]):
        assert (figures["state_bytes"], figures["run_memory"]) == (planned["state_bytes"], planned["run_memory"])
    assert "Running takes about" in CliRunner().invoke(main, ["inspect", str(bundle)]).stdout
    assert "Running takes about" in (bundle.path / "report.html").read_text()
    # Keys and values of 2 heads of 16 in float16, for two layers. Steps of 200 leave the flexible graph no ring.
    assert planned["state_bytes"] == 2 * 2 * 16 * 2 * 2 * 200 < planned["run_memory"]
    ringed = llmc.export(source, dry_run=True, **options | {"context": None, "shapes": "8t200c"}).targets[0]
    assert ringed.state_bytes == 2 * 2 * 16 * 2 * (200 + 6 + 6 + 8)
