import pytest

import llmc
from tests.support.models import tiny_model
from tools.random_checkpoint import CONFIGS, write_checkpoint

TARGETS = ("onnx", "openvino", "qnn", "executorch", "mediatek", "onnx-genai", "openvino-genai")
PACKAGES = {
    "mediatek": "executorch",
    "qnn": "onnxruntime_qnn",
    "qnn-genai": "onnxruntime_qnn",
    "onnx-genai": "onnxruntime_genai",
    "openvino-genai": "openvino_genai",
}
NARROW = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Nearly all of it is one table, which the embedding and the head share."""
    folder = tmp_path_factory.mktemp("tied")
    write_checkpoint(folder, CONFIGS["smollm2-135m"] | NARROW | {"num_attention_heads": 4, "num_key_value_heads": 2})
    return folder


def check_plan(model, output, target, precision, **more):
    pytest.importorskip(PACKAGES.get(target, target.removesuffix("-llm")))
    options = {"targets": target, "precision": precision, "method": "rtn", "calibration_tokens": 1024, **more}
    plan = llmc.export(model, dry_run=True, **options)
    bundle = llmc.export(model, output=output, verify=False, **options)
    [planned], [written] = plan.targets, bundle.report["targets"]
    assert planned.size == pytest.approx(written["size"], rel=0.05)
    weights = sum(stage.weight_bytes for stage in planned.stages)
    assert weights < written["size"]
    assert weights + sum(planned.other_bytes.values()) == planned.size and min(planned.other_bytes.values()) > 0
    return plan.bundle_bytes / bundle.size


@pytest.mark.parametrize("target", [*TARGETS, "executorch-llm", "qnn-genai", "native"])
def test_the_planned_size_is_close_and_its_rows_add_up(tied, tmp_path, target):
    assert (
        0.99
        < check_plan(tied, tmp_path / "out", target, "A16W4" if target.startswith(("qnn", "mediatek")) else "A8W4")
        < 1.05
    )


@pytest.mark.full
@pytest.mark.parametrize(
    ("target", "precision", "more"),
    [
        *((target, "A16W8", {}) for target in TARGETS),
        *((target, "FP16", {}) for target in TARGETS if target != "qnn"),
        ("executorch", "A16W4", {}),
        ("qnn", "A16W4", {"socs": "sm8650"}),
        ("qnn-genai", "A16W4", {"socs": "sm8650"}),
        ("openvino", "A8W4", {"context": 8192}),
    ],
)
def test_the_planned_size_is_close_where_graphs_are_much_of_it(tmp_path, target, precision, more):
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "max_position_embeddings": 8192}
    model = tiny_model(tmp_path / "model", "gemma2", sliding_window=128, **sizes)
    check_plan(model, tmp_path / "out", target, precision, **more)


@pytest.mark.full
@pytest.mark.parametrize("precision", ["A8W4", "A8W8", "FP16"])
def test_the_planned_size_of_one_whole_pte_is_close(tmp_path, precision):
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}
    model = tiny_model(tmp_path / "model", "gemma3_text", sliding_window=128, **sizes)
    check_plan(model, tmp_path / "out", "executorch-llm", precision)
