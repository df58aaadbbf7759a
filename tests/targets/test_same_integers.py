"""One export puts the same integers in every target's files. Each is read back with its vendor's own reader."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import llmc
from llmc.runtime.engines.openvino import openvino
from tests.support import qnn_integers
from tests.support.executorch_files import product_integers, without_workers
from tests.support.models import tiny_model

# q, k, v, o, gate, up and down of one layer, and the head
ROWS = 64 + 32 + 32 + 64 + 128 + 128 + 64 + 320


def graph_files(bundle, target):
    stages = bundle.manifest.targets[target].stages
    return [bundle.path / stage.graphs[0].file for stage in stages if stage.role != "embedding"]


def from_onnx(bundle):
    for file in graph_files(bundle, "onnx"):
        graph = onnx.load(file).graph
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "MatMulNBits":
                stored = numpy_helper.to_array(tensors[node.input[1]])
                stored = stored.reshape(len(stored), -1).astype(np.int16)
                # A head's matrices are 8-bit, even where the 4-bit kernel reads their bytes in halves.
                if helper.get_node_attr_value(node, "bits") == 8 or file.name.startswith("head"):
                    yield stored - 128
                else:
                    yield np.stack([stored & 15, stored >> 4], -1).reshape(len(stored), -1) - 8


def from_openvino(bundle):
    for file in graph_files(bundle, "openvino"):
        weights = next(file.parent.glob("*.bin"))
        for node in openvino.Core().read_model(file, weights).get_ordered_ops():
            if node.get_type_name() == "Constant" and node.get_element_type().get_type_name() in ("i4", "i8"):
                yield node.get_data(dtype=np.int32, copy=True).reshape(node.get_output_shape(0)[0], -1)


def from_executorch(bundle):
    return [matrix for file in graph_files(bundle, "executorch") for matrix in product_integers(file)]


READERS = {
    "onnx": from_onnx,
    "openvino": from_openvino,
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
