"""Adapters that are chosen at run time, on the real engines and the stock runtimes, against peft."""

import shutil
from importlib import import_module

import numpy as np
import pytest

import llmc
from llmc.errors import InputError
from llmc.runtime.engines.openvino_import import import_without_telemetry
from tests.support.adapters import greedy_of, logits_of
from tests.support.runtime_bundles import WAYS, greedy_ids, random_ids

IDS = random_ids(37)
TURNS = ["wide", None, "narrow", "wide", "narrow", None]
ALL_WAYS = WAYS | {target: {"target": target, "threads": 1} for target in ("onnx-genai", "openvino-genai", "native")}


def test_the_adapters_change_the_reply(sources):
    assert len({tuple(greedy_of(model, IDS, 6)) for model in sources.peft.values()}) == 3


@pytest.mark.parametrize("way", ALL_WAYS)
def test_two_adapters_and_the_base_in_turns_match_peft(sources, bundle, way):
    session = llmc.load(bundle, **ALL_WAYS[way])
    assert session.adapters == ("wide", "narrow")
    for name in TURNS:
        np.testing.assert_allclose(session.logits(IDS, adapter=name), logits_of(sources.peft[name], IDS), atol=2e-4)
    for name in TURNS[:3]:
        assert greedy_ids(session, IDS, 6, adapter=name) == greedy_of(sources.peft[name], IDS, 6)


def test_onnxruntime_genai_switches_them_with_its_own_api(sources, bundle):
    import_module("llmc.runtime.engines.ort_support")  # turns ONNX Runtime's telemetry off first
    genai, folder = import_module("onnxruntime_genai"), bundle.path / "onnx-genai"
    model = genai.Model(str(folder))
    adapters = genai.Adapters(model)
    for name in sources.adapters:
        adapters.load(str(folder / "adapters" / f"{name}.onnx_adapter"), name)
    for name in TURNS:
        generator = genai.Generator(model, genai.GeneratorParams(model))
        if name:
            generator.set_active_adapter(adapters, name)
        for part, end in ((IDS[:-1], -2), (IDS[-1:], -1)):
            generator.append_tokens(np.array(part, np.int32))
            np.testing.assert_allclose(
                generator.get_logits()[0, -1], logits_of(sources.peft[name], IDS)[end], atol=2e-4
            )


def test_openvino_genai_switches_them_with_its_own_api(sources, bundle):
    """The prompt is longer than a block of the paged backend, whose prefix cache would mix the adapters up."""
    openvino, genai = map(import_without_telemetry, ("openvino", "openvino_genai"))
    folder = bundle.path / "openvino-genai"
    adapters = {name: genai.Adapter(folder / "adapters" / f"{name}.safetensors") for name in sources.adapters}
    exact = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    pipe = genai.LLMPipeline(folder, "CPU", adapters=genai.AdapterConfig(list(adapters.values())), **exact)
    for name in TURNS:
        chosen = genai.AdapterConfig(adapters[name]) if name else genai.AdapterConfig()
        result = pipe.generate(openvino.Tensor(np.array([IDS])), max_new_tokens=6, ignore_eos=True, adapters=chosen)
        assert result.tokens[0] == greedy_of(sources.peft[name], IDS, 6), name
    with pytest.raises(RuntimeError):
        genai.LLMPipeline(folder, "CPU", ATTENTION_BACKEND="PA")


@pytest.mark.parametrize("way", ["onnx-flexible", "onnx-static", "openvino-flexible"])
def test_only_the_same_adapter_reuses_a_cache_or_a_saved_one(sources, bundle, way, tmp_path):
    def reused_tokens(session, name):
        reply = session.generate(IDS, 3, temperature=0, stop_ids=[], adapter=name)
        assert [piece.id for piece in reply] == greedy_of(sources.peft[name], IDS, 3)
        return reply.stats.reused_tokens

    session, other = (llmc.load(bundle, **WAYS[way]) for _ in range(2))
    assert [reused_tokens(session, name) for name in ("wide", "wide", None, "narrow")] == [0, len(IDS), 0, 0]
    session.save(tmp_path / "narrow")
    for name in (None, "wide", "narrow"):
        other.restore(tmp_path / "narrow")
        assert reused_tokens(other, name) == (len(IDS) - 1 if name == "narrow" else 0)


def test_replies_that_are_read_in_turns_keep_their_adapters(sources, bundle):
    session = llmc.load(bundle, threads=1)
    replies = [session.generate(IDS, 4, temperature=0, stop_ids=[], adapter=name) for name in sources.peft]
    steps = [[piece.id for piece in pieces] for pieces in zip(*replies, strict=True)]
    assert np.transpose(steps).tolist() == [greedy_of(model, IDS, 4) for model in sources.peft.values()]
    session.close()
    assert greedy_ids(session, IDS, 4, adapter="narrow") == greedy_of(sources.peft["narrow"], IDS, 4)


def test_an_unknown_name_is_refused_at_the_call(bundle):
    session = llmc.load(bundle, threads=1)
    for call in (session.generate, session.logits, session.prefill):
        with pytest.raises(InputError, match=r"no adapter 'Wide'\. Choose from wide, narrow"):
            call(IDS, adapter="Wide")


@pytest.mark.parametrize("target", ["onnx", "onnx-genai", "openvino-genai"])
def test_a_packed_bundle_has_them_and_a_damaged_file_is_named(sources, bundle, target, tmp_path):
    packed = llmc.pack(bundle, tmp_path / "packed", target=target)
    session, files = llmc.load(packed, threads=1), packed.manifest.targets[target].adapters
    (packed.path / files["narrow"]).write_bytes((packed.path / files["narrow"]).read_bytes()[:-500])
    with pytest.raises(InputError, match=r"Cannot read the adapter .*narrow"):
        session.logits(IDS, adapter="narrow")
    shutil.copyfile(packed.path / files["wide"], packed.path / files["narrow"])
    with pytest.raises(InputError, match="narrow"):
        llmc.load(packed)
    np.testing.assert_allclose(session.logits(IDS, adapter="wide"), logits_of(sources.peft["wide"], IDS), atol=2e-4)
