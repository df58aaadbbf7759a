"""Adapters in OpenVINO's whole-model graphs.

An `openvino-genai` graph has no inputs for them, because the stock pipeline adds their products when it loads the
graph. llmc's engine does the same.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from llmc.bundle.adapters import factor_ports, stock_tensors
from llmc.bundle.ports import Interface, PortEntry
from llmc.runtime.adapters import Tensors, adapter_feed
from llmc.runtime.arrays import Port
from llmc.runtime.engines.openvino_import import import_without_telemetry

openvino = import_without_telemetry("openvino")

_LABEL = re.compile(r"\[(.+)\]")  # see `matmul_label`


class AdapterInputs:
    """The adapter ports of one inference request. They start as the base model's."""

    def __init__(self, compiled: Any, request: Any, interface: Interface) -> None:
        self._request, wanted = request, set(interface.find("adapter"))
        self._inputs = {port.any_name: port for port in compiled.inputs if port.any_name in wanted}
        self._ports = {
            name: Port(tuple(port.partial_shape.get_min_shape()), np.dtype(np.float32))
            for name, port in self._inputs.items()
        }
        self.bind({})

    def bind(self, tensors: Tensors) -> None:
        self._feed = adapter_feed(self._ports, tensors)  # the request does not keep the arrays alive
        for name, array in self._feed.items():
            self._request.set_tensor(self._inputs[name], openvino.Tensor(array, shared_memory=True))


def add_adapter_products(model: Any, interface: Interface, ranks: dict[str, int]) -> Interface:
    """Adds the products to each labelled MatMul, and returns the interface with their factors' ports."""
    ops, ports = import_without_telemetry("openvino.opset13"), []
    for matmul, update in _labelled(model):
        outputs, inputs = matmul.get_input_shape(1)
        down, up = (ops.parameter([ranks[update], size], np.float32) for size in (inputs, outputs))
        for parameter, name in zip((down, up), factor_ports(update), strict=True):
            parameter.output(0).set_names({name})
        readers, names = matmul.output(0).get_target_inputs(), matmul.output(0).get_names()
        change = ops.matmul(ops.matmul(matmul.input_value(0), down, False, True), up, False, False)
        total = ops.add(matmul, change).output(0)
        matmul.output(0).set_names(set())
        total.set_names(names)
        for reader in readers:
            reader.replace_source_output(total)
        model.add_parameters([down, up])
        ports += [PortEntry(name, "adapter") for name in factor_ports(update)]
    model.validate_nodes_and_infer_types()
    return replace(interface, inputs=[*interface.inputs, *ports])


def _labelled(model: Any) -> Iterator[tuple[Any, str]]:
    for node in model.get_ordered_ops():
        if node.get_type_name() == "MatMul" and (label := _LABEL.match(node.get_friendly_name())):
            yield node, label[1]


def by_port(stock: Tensors) -> Tensors:
    """Returns the factors of a file for the stock pipeline as the added ports take them."""
    tensors: dict[str, np.ndarray] = {}
    for update in {label[1] for name in stock if (label := _LABEL.search(name))}:
        (down, up), (stock_down, stock_up) = factor_ports(update), stock_tensors(update)
        tensors |= {down: stock[stock_down], up: np.ascontiguousarray(stock[stock_up].T)}
    return tensors
