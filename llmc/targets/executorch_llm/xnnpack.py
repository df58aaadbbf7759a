"""Describes a partition as an `XNNGraph` of ExecuTorch's XNNPACK schema. Its constants are named, and not included."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from llmc.compiler.weights import QuantizedWeight
from llmc.targets.executorch.values import VIEW, Dims, Value
from llmc.targets.executorch_llm.arrays import Array, array_of
from llmc.targets.executorch_llm.forward import is_dynamic, upper_bound

Table = dict[str, Any]

_UNARY = {
    "aten.neg.default": "XNNNegate",
    "aten.abs.default": "XNNAbs",
    "aten.exp.default": "XNNExp",
    "aten.log.default": "XNNLog",
    "aten.sqrt.default": "XNNSquareRoot",
    "aten.rsqrt.default": "XNNReciprocalSquareRoot",
    "aten.tanh.default": "XNNTanh",
    "aten.sigmoid.default": "XNNSigmoid",
    "aten.gelu.default": "XNNGelu",
    "aten.relu.default": "XNNClamp",
    "aten._softmax.default": "XNNSoftmax",
}
_BINARY = {
    "aten.add.Tensor": "XNNAdd",
    "aten.sub.Tensor": "XNNSubtract",
    "aten.mul.Tensor": "XNNMultiply",
    "aten.div.Tensor": "XNNDiv",
    "aten.maximum.default": "XNNMaximum",
    "aten.minimum.default": "XNNMinimum",
}
_LINEAR, _PERMUTE = "aten.linear.default", "aten.permute_copy.default"
_SLICE, _CONCAT = "aten.slice_copy.Tensor", "aten.cat.default"
OPS = frozenset({*_UNARY, *_BINARY, _LINEAR, _PERMUTE, _SLICE, _CONCAT, VIEW})

_NO_VALUE = 2**32 - 1
_BY_NAME = 2**64 - 1  # in place of a constant's offset
_INPUT, _OUTPUT = 1, 2
_HEADER = struct.Struct("<4x4sHIIIQ")
_HEADER_ROOM = 32


def describe(
    calls: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value], step: int, name: Callable[[Array], str]
) -> Table:
    """Returns the graph for at most `step` tokens. `name` gives the key under which the file holds an array."""
    graph = _Graph(step, name)
    for number, value in enumerate([*inputs, *outputs]):
        flags = _INPUT if number < len(inputs) else _OUTPUT
        graph.ids[value] = graph.tensor(value.shape, "fp32", external_id=number, flags=flags)
    for call in calls:
        graph.add(call)
    return {
        "version": "0",
        "xnodes": graph.nodes,
        "xvalues": graph.tensors,
        "num_externs": len(inputs) + len(outputs),
        "input_ids": [graph.ids[value] for value in inputs],
        "output_ids": [graph.ids[value] for value in outputs],
        "constant_data": graph.constants,
    }


def with_header(flatbuffer: bytes) -> bytes:
    """Returns what the backend loads: a header that locates the graph and its (empty) inline constants."""
    header = _HEADER.pack(b"XH00", _HEADER.size, _HEADER_ROOM, len(flatbuffer), _HEADER_ROOM + len(flatbuffer), 0)
    return header.ljust(_HEADER_ROOM, b"\0") + flatbuffer


class _Graph:
    def __init__(self, step: int, name: Callable[[Array], str]) -> None:
        self._step, self._name = step, name
        self.nodes: list[Table] = []
        self.tensors: list[Table] = []
        self.constants: list[Table] = [{}]  # index 0 means no constant
        self.ids: dict[Value, int] = {}
        self._int8_rows: dict[tuple[Value, str], int] = {}

    def add(self, call: Value) -> None:
        kind, fields = self._operation(call)
        self._node(kind, **fields, output_id=self._id(call))
        if kind == "XNNClamp":
            self.nodes[-1]["output_min_max"] = {"output_min": 0, "output_max": "inf"}

    def tensor(self, shape: Dims, datatype: str, quantization: tuple[str, Table] | None = None, **fields: int) -> int:
        number, kind = len(self.tensors), "XNNTensorValue"
        table: Table = {"datatype": f"xnn_datatype_{datatype}", "id_out": number, "external_id": _NO_VALUE}
        table |= {"num_dims": len(shape), "dims": upper_bound(shape, self._step), **fields}
        if quantization:
            kind = "XNNQuantizedTensorValue"
            table = {"tensor_value": table, "quant_params_type": quantization[0], "quant_params": quantization[1]}
        self.tensors.append({"xvalue_union_type": kind, "xvalue_union": table})
        return number

    def _operation(self, call: Value) -> tuple[str, Table]:
        operands = [self._id(operand) for operand in call.operands]
        if call.op in _UNARY:
            return _UNARY[call.op], {"input_id": operands[0]}
        if call.op in _BINARY:
            return _BINARY[call.op], {"input1_id": operands[0], "input2_id": operands[1]}
        if call.op == _CONCAT:
            parts = {f"input{number}_id": part for number, part in enumerate(operands, 1)}
            return f"XNNConcatenate{len(parts)}", {"axis": call.args[1], **parts}
        if call.op == _LINEAR:
            rows, matrix, bias, *_ = *operands, _NO_VALUE
            if isinstance(weight := array_of(call.args[1]).weight, QuantizedWeight):
                rows = self._in_int8(call.args[0], weight)
            return "XNNFullyConnected", {"input1_id": rows, "filter_id": matrix, "bias_id": bias}
        source = {"input_id": operands[0], "num_dims": len(call.shape)}
        if call.op == _PERMUTE:
            return "XNNStaticTranspose", source | {"perm": call.args[1]}
        sizes = [0 if is_dynamic(size) else size for size in call.shape]  # XNNPACK infers a size of 0
        if call.op == VIEW:
            return "XNNStaticReshape", source | {"new_shape": sizes}
        _, axis, start, _ = call.args
        offsets = [start if index == axis else 0 for index in range(len(sizes))]
        return "XNNStaticSlice", source | {"offsets": offsets, "sizes": sizes}

    def _node(self, kind: str, **fields: Any) -> None:
        self.nodes.append({"xnode_union_type": kind, "xnode_union": fields})

    def _id(self, value: Value) -> int:
        if value not in self.ids:
            self.ids[value] = self._constant(value) if value.op == "constant" else self.tensor(value.shape, "fp32")
        return self.ids[value]

    def _in_int8(self, rows: Value, weight: QuantizedWeight) -> int:
        """Products share the rounded rows only if their weights have one format, since that decides the packing."""
        key = rows, weight.storage
        if key not in self._int8_rows:
            self._int8_rows[key] = self.tensor(rows.shape, "qdint8", ("PerTokenDynamicQuant", {"num_nonbatch_dims": 1}))
            self._node("XNNConvert", input_id=self.ids[rows], output_id=self._int8_rows[key])
        return self._int8_rows[key]

    def _constant(self, value: Value) -> int:
        array = array_of(value)
        weight, data = array.weight, self._data(array)
        if array.part == "floats":
            return self.tensor(value.shape, f"fp{8 * array.dtype.itemsize}", constant_buffer_idx=data)
        assert isinstance(weight, QuantizedWeight)
        group = weight.grid.group_size
        scales = Array(weight, "scales", torch.bfloat16 if group else torch.float32)
        count = scales.nbytes // scales.dtype.itemsize
        grid = {"scale": [], "channel_dim": 0, "scale_buffer_idx": self._data(scales), "num_scales": count}
        quantization = ("PerChannelGroupQuant", grid | {"group_size": group}) if group else ("PerChannelQuant", grid)
        datatype = "qbint4" if group else f"qcint{weight.bits}"
        return self.tensor(value.shape, datatype, quantization, constant_buffer_idx=data)

    def _data(self, array: Array) -> int:
        self.constants.append({"offset": _BY_NAME, "size": array.nbytes, "named_key": self._name(array)})
        return len(self.constants) - 1
