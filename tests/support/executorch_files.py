"""Reads `.pte` files back, and lowers in the test's own process."""

import json
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from llmc.targets.executorch import TARGET, vendor  # noqa: F401  (vendor imports ExecuTorch quietly)

# isort: split
from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize
from executorch.exir._serialize._flatbuffer import _flatc_decompile
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.schema import KernelCall


@contextmanager
def without_workers():
    """Each worker spends seconds on imports, which a test of what is lowered need not pay."""
    job = TARGET._job
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TARGET, "_job", lambda *args: replace(job(*args), isolated=False))
        yield


def methods(path) -> dict:
    return {plan.name: plan for plan in deserialize_pte_binary(Path(path).read_bytes()).program.execution_plan}


def calls(plan) -> list[str]:
    """The kernel or the delegate of each instruction."""
    steps = [instruction.instr_args for instruction in plan.chains[0].instructions]
    return [
        plan.operators[step.op_index].name if isinstance(step, KernelCall) else plan.delegates[step.delegate_index].id
        for step in steps
    ]


def product_integers(path) -> list[np.ndarray]:
    """The integers [rows, columns] of every quantized matrix that a file's first method multiplies by."""
    file = deserialize_pte_binary(Path(path).read_bytes())
    plan = file.program.execution_plan[0]
    found = list(_portable_integers(file.program, plan))
    for delegate in plan.delegates:
        found += _xnnpack_integers(file.program.backend_delegate_data[delegate.processed.index].data, file.named_data)
    return found


def _portable_integers(program, plan):
    for name, instruction in zip(calls(plan), plan.chains[0].instructions, strict=True):
        if name.endswith(("::embedding_4bit", "::dequantize_per_channel")):
            tensor = plan.values[instruction.instr_args.args[0]].val
            stored = program.constant_buffer[tensor.data_buffer_idx].storage
            data = np.frombuffer(stored, np.uint8, np.prod(tensor.sizes)).reshape(tensor.sizes)
            yield _unpacked(data >> 4, data & 15) if name.endswith("4bit") else data.view(np.int8)


def _xnnpack_integers(blob, named_data):
    header = xnnpack_graph_serialize.XNNHeader.from_bytes(blob[: xnnpack_graph_serialize.XNNHeader.EXPECTED_LENGTH])
    with tempfile.TemporaryDirectory() as folder:
        schema, graph = Path(folder, "schema.fbs"), Path(folder, "graph.bin")
        schema.write_bytes(xnnpack_graph_serialize._get_schema_bytes())
        graph.write_bytes(blob[header.flatbuffer_offset : header.flatbuffer_offset + header.flatbuffer_size])
        _flatc_decompile(folder, str(schema), str(graph), ["--raw-binary"])
        graph = json.loads(graph.with_suffix(".json").read_text())
    for value in graph["xvalues"]:
        tensor = value["xvalue_union"].get("tensor_value", {})
        if tensor.get("constant_buffer_idx"):
            entry = named_data.pte_data[graph["constant_data"][tensor["constant_buffer_idx"]]["named_key"]]
            data = np.frombuffer(named_data.buffers[entry.buffer_index], np.uint8).reshape(tensor["dims"][0], -1)
            yield _unpacked(data & 15, data >> 4) if tensor["datatype"].endswith("int4") else data.view(np.int8)


def _unpacked(even, odd):
    return np.stack([even, odd], -1).reshape(len(even), -1).astype(np.int8) - 8
