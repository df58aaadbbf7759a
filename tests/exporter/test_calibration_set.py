import pytest

import llmc
from llmc.exporter import calibration_set
from llmc.inputs.options import make_options
from tests.support.calibration import CharTokenizer
from tests.support.models import tiny_model
from tests.support.programs import fused_program


@pytest.fixture
def count_tokens(monkeypatch, tmp_path):
    class Tokenizer(CharTokenizer):
        def __init__(self, folder):
            super().__init__()

        exists = staticmethod(lambda folder: True)

    def count_tokens(prompts, **options):
        (tmp_path / "p.txt").write_text("A prompt that does not divide the total evenly?\n" * prompts)
        options = make_options(model="m", calibration=tmp_path / "p.txt", **options)
        return sum(map(len, calibration_set.calibration_sequences(options, tmp_path, 512, graph)))

    graph = fused_program(tiny_model(tmp_path / "model", vocab_size=1 << 17, hidden_size=16)).graph
    monkeypatch.setattr(calibration_set, "Tokenizer", Tokenizer)
    return count_tokens


def test_a_long_text_is_not_blamed_for_the_limit_on_tokens(count_tokens, caplog):
    assert 900 < count_tokens(100, calibration_tokens=1024) < 1024
    assert not caplog.text
    count_tokens(100, calibration_tokens=500)
    assert [message.split(".")[0] for message in caplog.messages] == ["--calibration-tokens is only 500"]


def test_a_short_text_is_named_and_filled_up(count_tokens, caplog):
    assert count_tokens(2, calibration_tokens=1024) > 600
    assert "text has only 130 tokens" in caplog.text and "added from the shipped set" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "config", "tokens"),
    [
        ("llama", {}, 12_288),
        ("llama", {"intermediate_size": 2048}, 16_384),
        ("llama", {"intermediate_size": 8192}, 32_768),
        ("mixtral", {"intermediate_size": 512, "num_local_experts": 8, "num_experts_per_tok": 2}, 16_384),
    ],
)
def test_the_default_tokens_follow_the_widest_matrix(tmp_path, model_type, config, tokens):
    graph = fused_program(tiny_model(tmp_path, model_type, num_hidden_layers=1, **config)).graph
    assert [calibration_set.default_tokens(graph, refine) for refine in (False, True)] == [tokens, 4 * tokens]


def test_a_folder_calibrates_an_export_and_is_recorded_by_name_and_content(tmp_path):
    model, table = tiny_model(tmp_path / "model"), tmp_path / "set/part/rows.csv"
    table.parent.mkdir(parents=True)
    recorded = []
    for answer in ("yes", "no"):
        table.write_text("question;answer\n" + f"Is it so?;{answer}\n" * 20)
        options = {"calibration": tmp_path / "set", "calibration_tokens": 64, "shapes": "4t32c", "verify": False}
        recorded.append(llmc.export(model, output=tmp_path / answer, **options).manifest.recipe["calibration"])
    assert [item["name"] for item in recorded] == ["set", "set"]
    assert recorded[0]["sha256"] != recorded[1]["sha256"]
