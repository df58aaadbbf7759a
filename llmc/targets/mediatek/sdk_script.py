"""A script that compiles described graphs with MediaTek's backend. It runs on Python 3.10, and imports none of llmc.

sdk_script.py versions
sdk_script.py compile GRAPHS SOC SHARED_WEIGHTS_KEY OUTPUT
"""

from __future__ import annotations

import json
import operator
import platform
import sys
from functools import reduce
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

_PACKAGES = ("torch", "executorch", "mtk-converter", "mtk-neuron")
# What MediaTek's own export scripts for language models pass.
_COMPILE_SPECS = {"gno": b"LTS", "gno-exp": b"", "gno-non-4d-tiling": b"", "ImportForever": b"\x01"}


def versions() -> dict[str, str]:
    import_module("executorch.backends.mediatek")
    installed = {
        str(item.metadata["Name"]).lower().replace("_", "-"): item.version for item in metadata.distributions()
    }
    return {"python": platform.python_version()} | {name: installed[name] for name in _PACKAGES if name in installed}


def compile_graphs(graphs: str, soc: str, key: str, output: str) -> dict[str, Any]:
    import torch
    from executorch import exir
    from executorch.backends.mediatek import NeuropilotPartitioner
    from executorch.exir.backend.compile_spec_schema import CompileSpec

    # These register the quantize and dequantize ops, and the variants that CPU kernels implement.
    import_module("torch.ao.quantization.fx._decomposed")
    import_module("executorch.extension.pybindings.portable_lib")
    import_module("executorch.kernels.quantized")

    specs = _COMPILE_SPECS | {"platform-config": soc.encode(), "ExtractSharedBlobKey": key.encode()}
    methods = torch.load(graphs, weights_only=True, mmap=True)
    # All shapes go in one call, which is what lets the backend store their weights once.
    lowered = exir.to_edge_transform_and_lower(
        {name: _exported(method) for name, method in methods.items()},
        partitioner={name: [NeuropilotPartitioner([CompileSpec(*item) for item in specs.items()])] for name in methods},
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
    )
    calls = [
        {node.target.__name__ for node in lowered.exported_program(name).graph.nodes if node.op == "call_function"}
        for name in methods
    ]
    planning = exir.passes.MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    config = exir.ExecutorchBackendConfig(memory_planning_pass=planning, extract_delegate_segments=True)
    with Path(output).open("wb") as file:
        lowered.to_executorch(config).write_to_file(file)
    return {
        "delegated": all("executorch_call_delegate" in names for names in calls),
        "left": sorted(set().union(*calls) - {"executorch_call_delegate", "getitem"}),
    }


def _exported(method: dict[str, Any]) -> Any:
    import torch

    root, graph = torch.nn.Module(), torch.fx.Graph()
    nodes: list[Any] = []
    examples = []

    def argument(arg: Any) -> Any:
        if isinstance(arg, list):
            return [argument(item) for item in arg]
        return nodes[arg["value"]] if isinstance(arg, dict) else arg

    for number, value in enumerate(method["values"]):
        op, name = value["op"], f"x{number}"
        if op == "input":
            nodes.append(graph.placeholder(name))
            examples.append(torch.empty(value["shape"]))
        elif op == "constant":
            root.register_buffer(name, value["data"])
            nodes.append(graph.get_attr(name))
        else:
            target: Any = operator.getitem if op == "getitem" else reduce(getattr, op.split("."), torch.ops)
            nodes.append(graph.call_function(target, tuple(argument(value["args"])), value["kwargs"]))
    graph.output(tuple(nodes[number] for number in method["outputs"]))
    return torch.export.export(torch.fx.GraphModule(root, graph), tuple(examples))


if __name__ == "__main__":
    result = versions() if sys.argv[1] == "versions" else compile_graphs(*sys.argv[2:])
    print(f"\nllmc result: {json.dumps(result)}", flush=True)
