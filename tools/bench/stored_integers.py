"""Reads the signed integers of a bundle's matrices back, with each vendor's own reader."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from llmc.runtime.bundle import Bundle
from llmc.runtime.engines.openvino import openvino

_OFFSETS = {"i4": 0, "i8": 0, "u4": 8, "u8": 128}


def graph_files(bundle: Bundle, target: str, *roles: str) -> list[Path]:
    return [
        bundle.path / stage.graphs[0].file for stage in bundle.manifest.targets[target].stages if stage.role in roles
    ]


def from_onnx(bundle: Bundle, *roles: str) -> Iterator[np.ndarray]:
    for file in graph_files(bundle, "onnx", *roles):
        graph = onnx.load(file).graph
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        makers = {name: node.op_type for node in graph.node for name in node.output}
        sources = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Reshape"}
        pairs = {
            node.output[0] for node in graph.node if node.op_type == "Mul" and makers.get(node.input[0]) == "Reshape"
        }
        for node in graph.node:
            if node.op_type == "MatMulNBits":
                stored = numpy_helper.to_array(tensors[node.input[1]])
                stored = stored.reshape(len(stored), -1).astype(np.int16)
                # With float activations, the 4-bit kernel reads an 8-bit matrix in halves, against pairs of inputs.
                if helper.get_node_attr_value(node, "bits") == 8 or sources.get(node.input[0]) in pairs:
                    yield stored - 128
                else:
                    yield np.stack([stored & 15, stored >> 4], -1).reshape(len(stored), -1) - 8


def from_openvino(bundle: Bundle, *roles: str) -> Iterator[np.ndarray]:
    for file in graph_files(bundle, "openvino", *roles):
        for node in openvino.Core().read_model(file, next(file.parent.glob("*.bin"))).get_ordered_ops():
            if node.get_type_name() == "Constant" and (kind := node.get_element_type().get_type_name()) in _OFFSETS:
                shape = list(node.get_output_shape(0))
                if shape[-1] > 1:  # zero points have one column
                    yield node.get_data(dtype=np.int32, copy=True).reshape(shape[0], -1) - _OFFSETS[kind]


READERS = {"onnx": from_onnx, "openvino": from_openvino}
