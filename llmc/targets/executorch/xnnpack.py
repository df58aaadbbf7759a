"""Delegates a method to XNNPACK in as few pieces as possible: one, for most models.

llmc knows which of its ops XNNPACK runs. A partitioner would search for them, and split at every op it is unsure of.
"""

from __future__ import annotations

from itertools import groupby
from typing import Any

import torch
from torch.export import ExportedProgram

from llmc.targets.executorch import vendor
from llmc.targets.executorch.form import XNNPACK
from llmc.targets.executorch.programs import DELEGATE_CALL, exported_program
from llmc.targets.executorch.quantization import DEQUANTIZE, QUANTIZE
from llmc.targets.executorch.values import CAST, TOP_K, VIEW, Method, Value, reachable

_PORTABLE = (
    "aten.embedding.default",
    "aten.erf.default",
    "aten.pow.Tensor_Tensor",
    "aten.amax.default",
    "aten.round.default",
    "aten.gather.default",
    TOP_K,
)


def delegated(method: Method, store: Any) -> Method:
    """Returns the method with each run of XNNPACK ops replaced by a delegate call. The weights go into `store`."""
    calls = [value for value in reachable(method.outputs) if value.is_call]
    early = _before_the_delegate(calls)
    outer: dict[Value, Value] = {}

    def outside(arg: Any) -> Any:
        return list(map(outside, arg)) if isinstance(arg, list) else outer.get(arg, arg)

    runs = [list(run) for _, run in groupby((call for call in calls if call not in early), _is_portable)]
    for number, run in enumerate(runs):
        if _is_portable(run[0]):
            for call in run:
                outer[call] = Value(
                    call.op, call.shape, call.dtype, tuple(map(outside, call.args)), dynamic=call.dynamic
                )
            continue
        piece = _piece(run, [call for later in runs[number + 1 :] for call in later], method)
        program = exported_program(piece)
        module = vendor.LoweredBackendModule(program, XNNPACK, serialized(program, store), [])
        result = Value(DELEGATE_CALL, (), args=(module, *(outer.get(value, value) for value in piece.inputs)))
        for index, value in enumerate(piece.outputs):
            outer[value] = Value("getitem", value.shape, value.dtype, (result, index), dynamic=value.dynamic)
    return Method(method.inputs, [outer.get(value, value) for value in method.outputs])


def _is_portable(call: Value) -> bool:
    """Returns whether a call needs a portable kernel: XNNPACK lacks the op, or it works on int64 indices."""
    on_indices = not _is_quantization(call) and any(value.dtype == torch.int64 for value in (call, *call.operands))
    joins_runs = call.op == "aten.cat.default" and any(value.dynamic for value in call.operands)
    return call.op in _PORTABLE or on_indices or joins_runs


def _before_the_delegate(calls: list[Value]) -> set[Value]:
    """Returns the calls to run before the delegate: table look-ups, and views of inputs, which it would copy."""
    early: set[Value] = set()
    for call in calls:
        if (call.op == VIEW or _is_portable(call)) and all(not x.is_call or x in early for x in call.operands):
            early.add(call)
    return early


def _piece(run: list[Value], later: list[Value], method: Method) -> Method:
    inside = set(run)
    wanted = {*method.outputs, *(value for call in later for value in _float_operands(call))}
    outputs = [call for call in run if call in wanted]

    def is_input(value: Value) -> bool:
        return value.op != "constant" and value not in inside and not _is_quantization(value)

    return Method([value for value in reachable(outputs, is_input) if is_input(value)], outputs)


def _is_quantization(value: Value) -> bool:
    """Returns whether XNNPACK fuses this op into a matmul. Each piece repeats such ops instead of passing results."""
    source = value.args[0] if value.op == "getitem" else value
    return source.op.startswith("quantized_decomposed.") and source.op not in (QUANTIZE, DEQUANTIZE)


def _float_operands(call: Value) -> list[Value]:
    found = reachable(call.operands, lambda value: not _is_quantization(value))
    return [value for value in found if not _is_quantization(value)]


def serialized(program: ExportedProgram, store: Any) -> bytes:
    """Serializes like `XnnpackBackend.preprocess`, without its 17 passes, which retrace and change nothing here."""
    backend = vendor.xnnpack_preprocess
    external = backend.generate_node_to_external_map(program, program.graph_module)
    graph = backend.XNNGraph("0", [], [], len(external), [], [], [backend.ConstantDataOffset(0, 0)])
    visitors, ids = backend.get_node_visitors(program, external, store), {}  # type: ignore[var-annotated]
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    for node in calls:
        if "quantize_per" in node.target.__name__ and node.target.__name__ not in (QUANTIZE, DEQUANTIZE):
            vendor.tag_as_implicit_q_dq(node)
    for node in calls:
        visitor = visitors[node.target.__name__]
        if node.target.__name__ == CAST:  # ExecuTorch's visitor would treat a cast as a layout change
            for tensor in (node.args[0], node):
                visitor.define_tensor(tensor, graph, ids)
            convert = vendor.XNNConvert(input_id=ids[node.args[0]], output_id=ids[node], flags=0)
            graph.xnodes.append(vendor.XNode(convert, backend.DEFAULT_DEBUG_HANDLE))
        else:
            visitor.define_node(node, graph, ids, backend.DEFAULT_DEBUG_HANDLE)
    return backend.serialize_xnnpack_binary(graph, bytearray())
