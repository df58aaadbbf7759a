"""Assembles an ONNX model whose weights stay in their files."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from llmc.targets.weight_files import Region

OPSET = 21
MICROSOFT = "com.microsoft"


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class OnnxBuilder:
    """Values are their names. Names are short, because every shape's graph repeats them."""

    def __init__(self, name: str, opset: int = OPSET) -> None:
        self.model = helper.make_model(
            helper.make_graph([], name, [], []),
            opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)],
            ir_version=10,
            producer_name="llmc",
        )
        self.graph = self.model.graph
        self._numbers = count()
        self._known: dict[Any, str] = {}

    def fresh_name(self) -> str:
        return f"v{next(self._numbers)}"

    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> str:
        if name not in self._known:
            self.graph.input.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return self._known.setdefault(name, name)

    def empty_by_default(self, name: str, dtype: Any, rows: str, columns: int) -> None:
        """Declares a matrix input that need not be fed, and then has no rows."""
        if name not in self._known:
            self.input(name, dtype, [rows, columns])
            self.graph.initializer.append(numpy_helper.from_array(np.zeros((0, columns), dtype), name))

    def output(self, name: str, dtype: Any, shape: Sequence[int | str]) -> str:
        self.graph.output.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def node(self, op: str, inputs: Sequence[str], outputs: Sequence[str], domain: str = "", **attrs: Any) -> None:
        self.graph.node.append(helper.make_node(op, inputs, outputs, domain=domain or None, **attrs))

    def op(self, op: str, *inputs: str, domain: str = "", **attrs: Any) -> str:
        """A node with one output. An identical node is made once."""
        key = (op, inputs, repr(attrs))
        if key not in self._known:
            self._known[key] = self.fresh_name()
            self.node(op, inputs, [self._known[key]], domain, **attrs)
        return self._known[key]

    def outputs(self, op: str, *inputs: str, count: int, **attrs: Any) -> list[str]:
        """Works like `op`, for a node with `count` outputs."""
        keys = [(op, inputs, repr(attrs), number) for number in range(count)]
        if keys[0] not in self._known:
            self._known |= {key: self.fresh_name() for key in keys}
            self.node(op, inputs, [self._known[key] for key in keys], **attrs)
        return [self._known[key] for key in keys]

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._known:
            self._known[key] = self.fresh_name()
            self.graph.initializer.append(numpy_helper.from_array(array, self._known[key]))
        return self._known[key]

    def stored(self, region: Region, shape: Sequence[int] | None = None) -> str:
        """A weight in a file beside the model, optionally under another shape of the same size."""
        key = (region, tuple(shape or region.shape))
        if key not in self._known:
            self._known[key] = self.fresh_name()
            tensor = self.graph.initializer.add(
                name=self._known[key],
                data_type=element_type(region.dtype),
                dims=shape or region.shape,
                data_location=onnx.TensorProto.EXTERNAL,
            )
            for name, value in (("location", region.file), ("offset", region.offset), ("length", region.nbytes)):
                tensor.external_data.add(key=name, value=str(value))
        return self._known[key]

    def cast(self, x: str, dtype: Any) -> str:
        return self.op("Cast", x, to=element_type(dtype))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant(shape))

    def slice(self, x: str, axis: int, start: int, stop: int) -> str:
        return self.op("Slice", x, self.constant([start]), self.constant([stop]), self.constant([axis]))

    def save(self, path: Path) -> None:
        path.write_bytes(self.model.SerializeToString(deterministic=True))
