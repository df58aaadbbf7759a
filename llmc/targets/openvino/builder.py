"""Writes OpenVINO's XML for a graph whose weights stay in their file.

OpenVINO's own serializer writes a weights file for each graph, and needs each constant in memory. Its reader infers
every type and shape again, so only those of inputs and constants are written here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from xml.sax.saxutils import quoteattr

import numpy as np

from llmc.targets.weight_files import Region

DYNAMIC = -1  # a size that is known only at run time

ELEMENT_TYPES = {"float32": "f32", "float16": "f16", "int64": "i64", "int32": "i32", "int8": "i8", "bool": "boolean"}
_OPSETS = {
    **dict.fromkeys(("Broadcast", "CumSum", "ScatterUpdate", "ShapeOf"), 3),
    **dict.fromkeys(("Range", "SoftPlus", "Swish"), 4),
    **dict.fromkeys(("Loop", "Round"), 5),
    **dict.fromkeys(("Assign", "GatherElements", "MVN", "ReadValue"), 6),
    "Gelu": 7,
    **dict.fromkeys(("Gather", "Slice", "Softmax"), 8),
    "TopK": 11,
    "ScaledDotProductAttention": 13,
    "GroupedMatMul": 17,
}
_CPU_EXTENSIONS = {"SelectiveSSM"}
_DECOMPRESSION = '<rt_info><attribute name="decompression" version="0"/></rt_info>'


class Value(NamedTuple):
    layer: int
    port: int


class Literals:
    """The small constants of all graphs (shapes, axes, epsilons), which follow the weights in their file."""

    def __init__(self, start: int) -> None:
        self.start = start
        self.content = bytearray()
        self._offsets: dict[bytes, int] = {}

    def offset(self, data: bytes) -> int:
        if data not in self._offsets:
            self.content += bytes(-(self.start + len(self.content)) % 8)
            self._offsets[data] = self.start + len(self.content)
            self.content += data
        return self._offsets[data]


class IrBuilder:
    """Builds one graph's XML. An op that is added twice with the same inputs becomes one layer."""

    def __init__(self, name: str, literals: Literals) -> None:
        self.name = name
        self._literals = literals
        self._layers: list[str] = []
        self._edges: list[str] = []
        self._known: dict[tuple[Any, ...], Value] = {}

    def op(self, kind: str, *inputs: Value, name: str = "", **attrs: Any) -> Value:
        return self._layer(kind, inputs, attrs, name)

    def input(self, name: str, element_type: str, shape: Sequence[int]) -> Value:
        return self._layer("Parameter", (), {"shape": tuple(shape), "element_type": element_type}, name, tensor=name)

    def output(self, name: str, value: Value) -> None:
        self._layers[value.layer] = self._layers[value.layer].replace("/></output>", f' names="{name}"/></output>')
        self._layer("Result", [value], {}, name, outputs=0)

    def subgraph(self) -> IrBuilder:
        return IrBuilder(self.name, self._literals)

    def result(self, value: Value) -> int:
        """Ends a subgraph in this value, and returns the layer that the parent's wiring names."""
        return self._layer("Result", [value], {}, f"result{len(self._layers)}", outputs=0).layer

    def with_body(self, kind: str, inputs: Sequence[Value], body: IrBuilder, wiring: str, outputs: int) -> list[Value]:
        inner = f"<body><layers>{''.join(body._layers)}</layers><edges>{''.join(body._edges)}</edges></body>"
        return self.outputs(kind, inputs, outputs, wiring + inner)

    def outputs(self, kind: str, inputs: Sequence[Value], count: int, extra: str = "") -> list[Value]:
        first = self._layer(kind, inputs, {}, outputs=count, extra=extra)
        return [Value(first.layer, first.port + index) for index in range(count)]

    def constant(self, values: Any, dtype: Any = np.int64) -> Value:
        array = np.asarray(values, dtype)
        return self.stored(Region("", self._literals.offset(array.tobytes()), array.shape, array.dtype.name))

    def scalar(self, value: float) -> Value:
        return self.constant(value, np.float32)

    def stored(self, region: Region, shape: Sequence[int] | None = None, element_type: str = "") -> Value:
        attrs = {"element_type": element_type or ELEMENT_TYPES[region.dtype], "shape": tuple(shape or region.shape)}
        return self._layer("Const", (), attrs | {"offset": region.offset, "size": region.nbytes})

    def dequantized(
        self, integers: Region, scales: Region, shape: Sequence[int], element_type: str, points: Region | None = None
    ) -> Value:
        """Returns a float16 matrix of `shape`: [rows, columns], or [rows, groups, group size]."""
        values = self.convert(self.stored(integers, shape, element_type), "f16")
        if points:
            values = self.op("Subtract", values, self.convert(self.stored(points, (*shape[:-1], 1), "u8"), "f16"))
        return self.op("Multiply", values, self.stored(scales, (*shape[:-1], 1)))

    def convert(self, x: Value, element_type: str) -> Value:
        return self.op("Convert", x, destination_type=element_type)

    def decompress(self, x: Value) -> Value:
        """Converts to float32, marked as decompression so that a plugin keeps the float16 weights in memory."""
        return self._layer("Convert", [x], {"destination_type": "f32"}, extra=_DECOMPRESSION)

    def reshape(self, x: Value, *shape: int) -> Value:
        """Reshapes `x`. A size of 0 copies the input's size on that axis."""
        return self.op("Reshape", x, self.constant(shape), special_zero=True)

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("Transpose", x, self.constant(order))

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.op("Unsqueeze", x, self.constant(axes))

    def slice(self, x: Value, axis: int, start: int, stop: int = 2**63 - 1) -> Value:
        return self.op("Slice", x, *(self.constant([item]) for item in (start, stop, 1, axis)))

    def split(self, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
        first = self._layer("VariadicSplit", [x, self.constant(axis), self.constant(sizes)], {}, outputs=len(sizes))
        return [Value(first.layer, first.port + index) for index in range(len(sizes))]

    def top_indices(self, x: Value, axis: int, k: int | Value, mode: str = "max") -> Value:
        """Returns int32 indices, the largest value's first. With the mode `min`, the smallest's."""
        attrs = {"axis": axis, "mode": mode, "sort": "value", "index_element_type": "i32", "stable": True}
        values = self._layer("TopK", [x, k if isinstance(k, Value) else self.constant(k)], attrs, outputs=2)
        return Value(values.layer, values.port + 1)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def gather(self, table: Value, indices: Value) -> Value:
        return self.op("Gather", table, indices, self.constant(0), batch_dims=0)

    def matmul(self, a: Value, b: Value, transpose_b: bool = False, name: str = "") -> Value:
        return self.op("MatMul", a, b, name=name, transpose_a=False, transpose_b=transpose_b)

    def size(self, x: Value, axis: int) -> Value:
        """Returns the size of an axis, as int64 [1]."""
        return self.gather(self.op("ShapeOf", x, output_type="i64"), self.constant([axis]))

    def xml(self, runtime_options: Mapping[str, str]) -> bytes:
        """Returns the file's content. A plugin applies `runtime_options` unless the application sets them itself."""
        options = "".join(f"<{key} value={quoteattr(value)}/>" for key, value in runtime_options.items())
        lines = [
            '<?xml version="1.0"?>',
            f'<net name={quoteattr(self.name)} version="11">',
            *("<layers>", *self._layers, "</layers>"),
            *("<edges>", *self._edges, "</edges>"),
            f"<rt_info><runtime_options>{options}</runtime_options></rt_info>",
            "</net>\n",
        ]
        return "\n".join(lines).encode()

    def _label(self, kind: str, name: str) -> str:
        return name or kind

    def _layer(
        self,
        kind: str,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        name: str = "",
        tensor: str = "",
        outputs: int = 1,
        extra: str = "",
    ) -> Value:
        key = (kind, name, *inputs, *attrs.items())
        if key in self._known:
            return self._known[key]
        number, first = len(self._layers), len(inputs)
        label = quoteattr(name if kind in ("Parameter", "Result") else f"{self._label(kind, name)}_{number}")
        version = "extension" if kind in _CPU_EXTENSIONS else f"opset{_OPSETS.get(kind, 1)}"
        data = "".join(f' {field}="{_text(value)}"' for field, value in attrs.items())
        names = f' names="{tensor}"' if tensor else ""
        ins = "".join(f'<port id="{port}"/>' for port in range(first))
        outs = "".join(f'<port id="{first + port}" precision="UNSPECIFIED"{names}/>' for port in range(outputs))
        self._layers.append(
            f'<layer id="{number}" name={label} type="{kind}" version="{version}">'
            f"<data{data}/>{extra}<input>{ins}</input><output>{outs}</output></layer>"
        )
        self._edges += (
            f'<edge from-layer="{item.layer}" from-port="{item.port}" to-layer="{number}" to-port="{port}"/>'
            for port, item in enumerate(inputs)
        )
        self._known[key] = Value(number, first)
        return self._known[key]


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join("?" if size == DYNAMIC else str(size) for size in value)
    return str(value).lower() if isinstance(value, bool) else str(value)
