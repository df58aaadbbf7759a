"""SmolLM2-135M-Instruct in chunked static graphs, on both CPU engines."""

import pytest

import llmc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGETS = ["onnx", "openvino"]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize(
    ("precision", "method", "most_kl"),
    [
        ("A8W4", "rtn", 0.35),
        pytest.param("A16W8", "rtn", 0.01, marks=pytest.mark.full),
        pytest.param("A16W4", "gptq", 0.12, marks=pytest.mark.full),
    ],
)
def test_it_names_the_capital_of_france(tmp_path, precision, method, most_kl):
    options = {"precision": precision, "method": method, "calibration_tokens": 4096, "max_kl": most_kl}
    bundle = llmc.export(MODEL, output=tmp_path / "out", targets=TARGETS, chunks=3, **options)
    for target in TARGETS:
        for static in (True, False):
            reply = llmc.load(bundle, target=target, static=static).generate(QUESTION, max_new_tokens=48, temperature=0)
            assert "Paris" in "".join(piece.text for piece in reply)
