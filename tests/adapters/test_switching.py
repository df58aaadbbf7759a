"""Adapters that are chosen at run time, on the real engines and the stock runtimes, against peft."""

from importlib import import_module

import numpy as np
import pytest

import llmc
from llmc.runtime.engines.openvino_import import import_without_telemetry
from tests.support.adapters import greedy_of, logits_of
from tests.support.runtime_bundles import WAYS, greedy_ids, random_ids

IDS = random_ids(37)
TURNS = ["wide", None, "narrow", "wide", "narrow", None]
ALL_WAYS = WAYS | {target: {"target": target, "threads": 1} for target in ("onnx-genai", "openvino-genai")}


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


@pytest.mark.parametrize("backend", ["PA", "SDPA"])
def test_openvino_genai_switches_them_with_its_own_api(sources, bundle, backend):
    openvino, genai = map(import_without_telemetry, ("openvino", "openvino_genai"))
    folder = bundle.path / "openvino-genai"
    adapters = {name: genai.Adapter(folder / "adapters" / f"{name}.safetensors") for name in sources.adapters}
    exact = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ATTENTION_BACKEND": backend}
    pipe = genai.LLMPipeline(folder, "CPU", adapters=genai.AdapterConfig(list(adapters.values())), **exact)
    for name in TURNS:
        chosen = genai.AdapterConfig(adapters[name]) if name else genai.AdapterConfig()
        result = pipe.generate(openvino.Tensor(np.array([IDS])), max_new_tokens=6, ignore_eos=True, adapters=chosen)
        assert result.tokens[0] == greedy_of(sources.peft[name], IDS, 6), name
