"""One export puts the same integers in every target's files. Each is read back with its vendor's own reader."""

import pytest

import llmc
from tests.support import qnn_integers
from tests.support.executorch_files import product_integers, without_workers
from tests.support.models import tiny_model
from tools.bench.stored_integers import from_onnx, from_openvino, graph_files

# q, k, v, o, gate, up and down of one layer, and the head
ROWS = 64 + 32 + 32 + 64 + 128 + 128 + 64 + 320
ROLES = ("chunk", "head")


def from_executorch(bundle):
    return [matrix for file in graph_files(bundle, "executorch", *ROLES) for matrix in product_integers(file)]


READERS = {
    "onnx": lambda bundle: from_onnx(bundle, *ROLES),
    "openvino": lambda bundle: from_openvino(bundle, *ROLES),
    "executorch": from_executorch,
    "qnn": qnn_integers.read_integers,
}


@pytest.mark.parametrize(
    ("precision", "method", "targets"),
    [
        ("A16W4", "gptq", ["onnx", "openvino", "executorch", "qnn"]),
        ("A8W4", "rtn", ["onnx", "openvino", "executorch"]),
        pytest.param("A8W8", "rtn", ["onnx", "openvino", "executorch"], marks=pytest.mark.full),
    ],
)
def test_every_target_holds_the_same_integers(tmp_path, precision, method, targets):
    model = tiny_model(tmp_path / "model", num_hidden_layers=1)
    options = {"precision": precision, "method": method, "shapes": "4t16c", "calibration_tokens": 512, "verify": False}
    with without_workers():
        bundle = llmc.export(model, output=tmp_path / "out", targets=targets, rotate=False, **options)
    # Targets stack and order matrices in their own ways, so it is the rows that are compared.
    rows = {name: sorted(row for matrix in READERS[name](bundle) for row in matrix.tolist()) for name in targets}
    assert len(set(map(tuple, rows["onnx"]))) >= ROWS
    assert [name for name in targets if rows[name] != rows["onnx"]] == []
