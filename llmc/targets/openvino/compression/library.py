"""Calls `nncf.compress_weights` on one fragment, and reads its integers and scales back."""

from __future__ import annotations

import io
import logging
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from llmc.compiler.ir import Node
from llmc.compiler.weights import Grid, QuantizedTile
from llmc.errors import Error
from llmc.runtime.engines.openvino_import import import_without_telemetry
from llmc.targets.openvino.compression.fragments import Fragment


@dataclass(frozen=True)
class Compressed:
    tile: QuantizedTile
    input_scale: Tensor | None  # AWQ's factor on the input, where no matrix before could absorb it


def compress(fragment: Fragment, samples: Any, count: int) -> dict[Node, Compressed]:
    """Compresses a fragment. `samples` can be iterated many times, and gives [1, tokens, width] for each input."""
    nncf, grid = import_without_telemetry("nncf"), fragment.grid
    logging.getLogger("nncf").setLevel(logging.ERROR)  # `nncf.set_log_level` would also change shared handlers
    try:
        with redirect_stdout(io.StringIO()):  # its progress bars
            model = nncf.compress_weights(
                _float_model(fragment),
                mode=nncf.CompressWeightsMode.NF4 if grid.normal_float else nncf.CompressWeightsMode.INT4_SYM,
                group_size=grid.group_size or -1,
                ratio=1.0,
                all_layers=True,
                awq=len(fragment.nodes) > 1,
                scale_estimation=True,
                dataset=nncf.Dataset(samples),
                subset_size=count,
            )
    except Exception as error:
        raise Error(f"NNCF failed on {fragment.nodes[-1].where}: {error}. Use --method gptq.") from error
    ops = {op.get_friendly_name(): op for op in model.get_ops()}
    return {node: _read_back(ops, number, node, grid) for number, node in enumerate(fragment.linears)}


def _float_model(fragment: Fragment) -> Any:
    openvino = import_without_telemetry("openvino")
    opset = import_without_telemetry("openvino.opset13")
    values = {node: opset.parameter([1, -1, node.shape[-1]], np.float32) for node in fragment.inputs}
    parameters = list(values.values())
    rules = {
        "mul": opset.multiply,
        "relu": opset.relu,
        "silu": opset.swish,
        "gelu": lambda x: opset.gelu(x, "ERF"),
        "gelu_tanh": lambda x: opset.gelu(x, "TANH"),
    }
    for node in fragment.nodes:
        inputs = [values[item] for item in node.inputs]
        if node.op == "linear":
            number = fragment.linears.index(node)
            matrix = opset.constant(node.weight.read().numpy(), name=f"matrix{number}")
            values[node] = opset.matmul(inputs[0], matrix, False, True, name=f"product{number}")
        else:
            values[node] = rules[node.op](*inputs)
    return openvino.Model([values[fragment.nodes[-1]]], parameters)


def _read_back(ops: dict[str, Any], number: int, node: Node, grid: Grid) -> Compressed:
    packed = torch.from_numpy(np.array(ops[f"matrix{number}"].get_data()).view(np.uint8).reshape(-1))
    nibbles = torch.stack([packed & 0x0F, packed >> 4], 1).flatten()[: node.weight.size].to(torch.int8)
    integers = (nibbles if grid.normal_float else nibbles ^ 8) - 8
    scales = _floats(ops[f"matrix{number}/scale"]).reshape(node.weight.rows, -1)
    before = ops[f"product{number}"].input_value(0).get_node()
    factors: Sequence[Any] = [item.get_node() for item in before.input_values()]
    constants = [factor for factor in factors if factor.get_type_name() == "Constant"]
    inserted = before.get_type_name() == "Multiply" and bool(constants)
    tile = QuantizedTile(integers.reshape(node.weight.shape), grid.storable(scales))
    return Compressed(tile, _floats(constants[0]).flatten() if inserted else None)


def _floats(constant: Any) -> Tensor:
    return torch.from_numpy(np.array(constant.get_data(), np.float32))
