"""Lowers methods with the user's partitioner, through the standard ExecuTorch flow that delegates expect."""

from __future__ import annotations

import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from llmc.errors import UnsupportedError
from llmc.targets.executorch import vendor
from llmc.targets.executorch.delegate import Delegate
from llmc.targets.executorch.programs import exported_program
from llmc.targets.executorch.values import Method

_NO_KERNEL = "dequantize_per_channel_group"


def partitioned(methods: Mapping[str, Method], delegate: Delegate, stage: str, config: Any) -> Any:
    """Returns the finished program. Raises if the delegate takes nothing, or leaves an op that has no kernel."""
    partitioners = {name: delegate.partitioners(stage) for name in methods}
    lowered = vendor.exir.to_edge_transform_and_lower(
        {name: _traced(method) for name, method in methods.items()},
        partitioner=partitioners,
        compile_config=vendor.edge_config(),
    )
    for name in methods:
        left = [str(node.target) for node in lowered.exported_program(name).graph.nodes if node.op == "call_function"]
        if any(_NO_KERNEL in target for target in left):
            raise UnsupportedError(
                f"The delegate {delegate.reference} left grouped 4-bit weights of {name} to the portable kernels, "
                "which cannot read them. Export with --group-size channel."
            )
        if str(vendor.executorch_call_delegate) not in left:
            raise UnsupportedError(
                f"The delegate {delegate.reference} took no part of {name}. "
                "Choose a precision that it supports, or leave out --delegate."
            )
    return lowered.to_executorch(config)


def backends_of(path: Path) -> set[str]:
    """Returns the ids of the delegates that a `.pte` file calls."""
    with path.open("rb") as file:
        program = vendor.read_program(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return {delegate.id for plan in program.execution_plan for delegate in plan.delegates}


def _traced(method: Method) -> torch.export.ExportedProgram:
    """Returns the method traced by torch.export, which adds the source metadata that partitioners match on."""
    examples = tuple(torch.empty(value.shape, dtype=value.dtype) for value in method.inputs)
    return torch.export.export(exported_program(method, edge=False).module(check_guards=False), examples)
