"""Builds the `ExportedProgram` that tracing a method would give, without tracing."""

from __future__ import annotations

import operator
from functools import cache, cached_property, reduce
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._pytree import tree_structure

from llmc.targets.executorch import vendor
from llmc.targets.executorch.quantization import CHOOSE_SCALES
from llmc.targets.executorch.values import CAST, TOP_K, Dims, Method, Value, reachable

DELEGATE_CALL = "delegate"  # its arguments are a lowered module and that module's inputs
_PAIRS = {CHOOSE_SCALES: (torch.float64, torch.int64), TOP_K: (torch.float32, torch.int64)}  # ops with two results


class _Signature(ExportGraphSignature):
    """Caches the tables that its base rebuilds at each look-up, which would make lowering quadratic in the layers."""

    inputs_to_buffers = cached_property(vars(ExportGraphSignature)["inputs_to_buffers"].fget)
    inputs_to_parameters = cached_property(vars(ExportGraphSignature)["inputs_to_parameters"].fget)
    inputs_to_lifted_tensor_constants = cached_property(
        vars(ExportGraphSignature)["inputs_to_lifted_tensor_constants"].fget
    )


def exported_program(method: Method, edge: bool = True) -> ExportedProgram:
    """Returns the method in the edge dialect, or else in ATen. Whatever computes `method.inputs` is left out."""
    given = set(method.inputs)
    needed = [value for value in reachable(method.outputs, given.__contains__) if value not in given]
    builder = _Builder(vendor.ops.edge if edge else torch.ops)
    for value in [*(value for value in needed if not value.is_call), *method.inputs]:
        builder.add_placeholder(value, value in given)
    for value in needed:
        if value.is_call:
            builder.add_call(value)
    outputs = tuple(builder.nodes[value] for value in method.outputs)
    builder.graph.output(outputs).meta["val"] = tuple(node.meta["val"] for node in outputs)
    results = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in outputs]
    structures = tree_structure(((0,) * len(method.inputs), {})), tree_structure((0,) * len(outputs))
    return ExportedProgram(
        root=builder.root,
        graph=builder.graph,
        graph_signature=(_Signature if edge else ExportGraphSignature)(builder.specs, results),
        state_dict=builder.buffers,
        range_constraints={},
        module_call_graph=[ModuleCallEntry("", ModuleCallSignature([], [], *structures))],
        verifiers=[vendor.EDGE_VERIFIER] if edge else None,
    )


class _Builder:
    def __init__(self, dialect: Any) -> None:
        self.root = torch.nn.Module()
        self.graph = fx.Graph()
        self.nodes: dict[Value, fx.Node] = {}
        self.specs: list[InputSpec] = []
        self.buffers: dict[str, Any] = {}
        self._mode = FakeTensorMode()
        self._target = cache(lambda op: reduce(getattr, op.split("."), dialect))
        self._shared_fake = cache(self._fake)

    def add_placeholder(self, value: Value, given: bool) -> None:
        node = self.graph.placeholder(f"x{len(self.nodes)}")
        if given:
            self.specs.append(InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None))
        else:
            name = value.name or node.name
            self.buffers[name] = value.data
            self.specs.append(InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, persistent=True))
            node.meta["shared"] = bool(value.name)
        node.meta["val"], node.meta["tensor_meta"] = self._fake(value.shape, value.dtype)
        self.nodes[value] = node

    def add_call(self, value: Value) -> None:
        args = tuple(map(self._argument, value.args))
        example, metadata = self._shared_fake(value.shape, value.dtype)
        if value.op == DELEGATE_CALL:
            name = f"lowered_module_{len(self.nodes)}"
            self.root.add_module(name, args[0])
            node = self.graph.call_function(vendor.executorch_call_delegate, (self.graph.get_attr(name), *args[1:]))
            results = args[0].original_module.graph.output_node().meta["val"]
            example = [self._shared_fake(tuple(item.shape), item.dtype)[0] for item in results]
        elif value.op == "getitem":
            node = self.graph.call_function(operator.getitem, args)
        else:
            kwargs: dict[str, Any] = {"dtype": value.dtype} if value.op == CAST else {}
            node = self.graph.create_node("call_function", self._target(value.op), args, kwargs, f"x{len(self.nodes)}")
        if value.op in _PAIRS:
            example = tuple(self._shared_fake(value.shape, dtype)[0] for dtype in _PAIRS[value.op])
        node.meta["val"], node.meta["tensor_meta"], node.meta["dynamic"] = example, metadata, value.dynamic
        self.nodes[value] = node

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, list):
            return list(map(self._argument, arg))
        return self.nodes[arg] if isinstance(arg, Value) else arg

    def _fake(self, shape: Dims, dtype: torch.dtype) -> tuple[Any, Any]:
        blank = torch.empty(shape, dtype=dtype, device="meta")
        return FakeTensor(self._mode, blank, torch.device("cpu")), _extract_tensor_metadata(blank)
