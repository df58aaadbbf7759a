"""Adapters for `AdapterConfig`. The pipeline itself adds their products, beside the MatMuls that their tensors name."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from torch.nn.functional import pad

from llmc.bundle.adapters import matmul_label, stock_tensors
from llmc.compiler.ir import Node, Program
from llmc.compiler.weights import Factors, MappedWeight
from llmc.targets.adapter_files import AdapterForm, Tensors
from llmc.targets.openvino import matrices
from llmc.targets.openvino.builder import Value
from llmc.targets.openvino.lowering import Lowering


def labelled_product(lowering: Lowering, node: Node, x: Value) -> Value:
    """Returns `x` times the node's matrix, in a MatMul that an adapter's tensors can name."""
    if not node.updates:
        return matrices.product(lowering, node, x)
    [update] = node.updates
    if node.inputs[0].op == "slice":  # the pipeline would read a split's first output, whichever one `x` is
        x = lowering.builder.reshape(x, 0, 0, 0)
    return matrices.product(lowering, node, x, matmul_label(update.name))


def adapter_form(program: Program) -> AdapterForm:
    paddings = {update.name: matrices.padding_of(node.weight) for node in program.find() for update in node.updates}
    return AdapterForm(tensors=partial(_by_matmul, paddings))


def _by_matmul(paddings: Mapping[str, int], update: str, factors: Factors) -> Tensors:
    """The pipeline gives `down` the MatMul's own input, which is padded to fill the matrix's last group."""
    (down, up), padding = factors, paddings[update]
    down = MappedWeight(partial(pad, pad=(0, padding)), down, shape=(down.rows, down.shape[1] + padding))
    return dict(zip(stock_tensors(update), (down, up), strict=True))
