"""Writes stages as `.pte` files. This is what a job runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.utils._pytree import tree_map

from llmc.bundle.ports import Interface
from llmc.compiler.ir import Stage
from llmc.compiler.weights import Weight
from llmc.targets.base import graph_name
from llmc.targets.executorch import vendor, xnnpack
from llmc.targets.executorch.constants import Constants
from llmc.targets.executorch.delegate import Delegate
from llmc.targets.executorch.form import TIED_FILE, Form, file_name
from llmc.targets.executorch.method import lower
from llmc.targets.executorch.partitioned import partitioned
from llmc.targets.executorch.programs import exported_program
from llmc.targets.executorch.values import Method, reachable


def write_stage(
    stage: Stage, interface: Interface, form: Form, tied: Sequence[Weight], delegate: Delegate | None, folder: Path
) -> None:
    """Writes one stage's `.pte`. The embedding also writes its `tied` parts to a data file, which the head shares."""
    if stage.role == "embedding":
        form, delegate = Form("portable", "float"), None
    constants = Constants(tied)
    methods = {
        graph_name(stage, shape.tokens, shape.cache): lower(stage, shape, interface, form, constants)
        for shape in stage.shapes
    }
    program = partitioned(methods, delegate, stage.name, _config()) if delegate else emitted(methods, form, _config())
    with (folder / file_name(stage)).open("wb") as file:
        program.write_to_file(file)
    if stage.role == "embedding":
        program.write_tensor_data_to_file(folder)


def _config() -> Any:
    # Leave the inputs in the caller's memory, so that a step does not copy the KV cache.
    return vendor.exir.ExecutorchBackendConfig(
        memory_planning_pass=vendor.passes.MemoryPlanningPass(alloc_graph_input=False)
    )


def emitted(methods: Mapping[str, Method], form: Form, config: Any) -> Any:
    """Returns the finished program, on XNNPACK or the portable kernels."""
    store = vendor.NamedDataStore()
    if form.kernels == "xnnpack":
        values = reachable(value for method in methods.values() for value in method.outputs)
        methods = {name: xnnpack.delegated(method, store) for name, method in methods.items()}
        for name in {value.name for value in values if value.op == "constant" and value.name}:
            del store.pte_data[name]
    programs = {name: _planned(exported_program(method), config) for name, method in methods.items()}
    return vendor.exir.ExecutorchProgramManager(programs, None, config, store.get_named_data_store_output())


def _planned(program: ExportedProgram, config: Any) -> ExportedProgram:
    """Runs only the passes of `to_executorch` that these graphs need. The others retrace and change nothing."""
    module, signature = program.graph_module, program.graph_signature
    buffers = signature.inputs_to_buffers
    for node in module.graph.nodes:
        if node.op == "output":
            node.meta["spec"] = [result.meta["spec"] for result in node.args[0]]
        elif node.op == "call_function" and node.target.__name__ == "getitem":
            node.meta["spec"] = node.args[0].meta["spec"][node.args[1]]
        elif node.op != "get_attr":
            node.meta["spec"] = tree_map(vendor.TensorSpec.from_tensor, node.meta["val"])
        if node.meta.get("dynamic"):
            node.meta["spec"].shape_dynamism = type(node.meta["spec"].shape_dynamism).DYNAMIC_BOUND
        if node.name in buffers:
            node.meta["spec"].const = True
            node.meta["constant_tag"] = TIED_FILE if node.meta["shared"] else None
    vendor.ReplaceViewCopyWithViewPass().call(module)
    config.to_out_var_pass.call(module)
    config.memory_planning_pass.run(module, signature)
    return program
