"""Describes methods as `ExecutionPlan`s of ExecuTorch's program schema: values, instructions and a memory plan."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from llmc.targets.executorch.form import XNNPACK
from llmc.targets.executorch.values import CAST, TOP_K, VIEW, Dims, Method, Value
from llmc.targets.executorch_llm.arrays import Array, array_of
from llmc.targets.executorch_llm.forward import CACHE, UPDATE_CACHE, is_dynamic, upper_bound
from llmc.targets.executorch_llm.schedule import Partition
from llmc.targets.executorch_llm.xnnpack import Table

# For each op: its kernel's overload, and the kernel's further arguments, which the call leaves at their defaults.
_KERNELS: dict[str, tuple[str, tuple[object, ...]]] = {
    "aten._local_scalar_dense.default": ("", ()),
    "aten.sym_size.int": ("int", ()),
    "executorch_prim.add.Scalar": ("Scalar", ()),
    "aten.arange.start_step": ("start_out", ()),
    "aten.embedding.default": ("out", (-1, False, False)),
    "quantized_decomposed.embedding_byte.default": ("out", ()),
    "quantized_decomposed.embedding_4bit.default": ("out", ()),
    "llama.custom_sdpa.default": ("out", ()),
    UPDATE_CACHE: ("out", ()),
    "aten.select_copy.int": ("int_out", ()),
    "aten.erf.default": ("out", ()),
    "aten.round.default": ("out", ()),
    "aten.pow.Tensor_Tensor": ("Tensor_Tensor_out", ()),
    "aten.amax.default": ("out", ()),
    "aten.gather.default": ("out", (False,)),
    TOP_K: ("values", (-1, True, True)),
    CAST: ("out", (False, None)),
    VIEW: ("out", ()),
    "aten.permute_copy.default": ("out", ()),
    "aten.slice_copy.Tensor": ("Tensor_out", (1,)),
    "aten.cat.default": ("out", ()),
}
_TYPES = {torch.uint8: "BYTE", torch.int8: "CHAR", torch.int64: "LONG", torch.float16: "HALF", torch.float32: "FLOAT"}
_ARENA = 1  # the one block of planned memory; 0 is reserved
_ALIGNMENT = 64
_OVERREAD = 16  # XNNPACK may read this far past the end of an input


def constant_plan(name: str, results: Sequence[int]) -> Table:
    """Returns a method that takes nothing and gives these integers or booleans."""
    plan = _Plan()
    return plan.table(name, [], [plan.literal(result) for result in results])


def forward_plan(method: Method, steps: Sequence[Value | Partition], step: int, place: Callable[[Array], int]) -> Table:
    """Returns `forward`, for at most `step` tokens. Partition N is in segment N. `place` gives a constant's index."""
    plan = _Forward(step, place)
    last_use = {operand: item for item in steps for operand in item.operands}
    inputs = [plan.index(value) for value in method.inputs]
    for item in steps:
        if isinstance(item, Partition):
            plan.call_delegate(item)
        else:
            plan.call_kernel(item)
        plan.release(value for value in item.operands if last_use[value] is item and value not in method.outputs)
    return plan.table("forward", inputs, [plan.index(value) for value in method.outputs])


class _Plan:
    def __init__(self) -> None:
        self.values: list[Table] = []
        self.instructions: list[Table] = []
        self.operators: dict[tuple[str, str], int] = {}
        self.delegates: list[Table] = []
        self.planned_bytes = 0

    def add(self, kind: str, **fields: Any) -> int:
        self.values.append({"val_type": kind, "val": fields})
        return len(self.values) - 1

    def literal(self, value: object) -> int:
        if value is None:
            return self.add("Null")
        kind = {bool: "Bool", int: "Int", float: "Double"}[type(value)]
        return self.add(kind, **{f"{kind.lower()}_val": value})

    def table(self, name: str, inputs: list[int], outputs: list[int]) -> Table:
        ports = {"inputs": inputs, "outputs": outputs}
        return {
            "name": name,
            "container_meta_type": {"encoded_inp_str": "", "encoded_out_str": ""},
            "values": self.values,
            **ports,
            "chains": [{**ports, "instructions": self.instructions}],
            "operators": [{"name": op, "overload": overload} for op, overload in self.operators],
            "delegates": self.delegates,
            "non_const_buffer_sizes": [0, self.planned_bytes] if self.planned_bytes else [0],
        }


class _Forward(_Plan):
    """Layers repeat the same few sizes, so a tensor takes a free block of exactly its size, or else a new one."""

    def __init__(self, step: int, place: Callable[[Array], int]) -> None:
        super().__init__()
        self._step, self._place = step, place
        self._indices: dict[Value, int] = {}
        self._blocks: dict[Value, tuple[int, int]] = {}  # the size and offset of each live activation
        self._free: dict[int, list[int]] = defaultdict(list)

    def index(self, value: Value) -> int:
        if value not in self._indices:
            self._indices[value] = self._declare(value)
        return self._indices[value]

    def release(self, values: Iterable[Value]) -> None:
        for value in values:
            if block := self._blocks.pop(value, None):
                self._free[block[0]].append(block[1])

    def call_delegate(self, partition: Partition) -> None:
        number, args = len(self.delegates), [self.index(value) for value in (*partition.operands, *partition.results)]
        self.delegates.append(
            {"id": XNNPACK, "processed": {"location": "SEGMENT", "index": number}, "compile_specs": []}
        )
        self._instruct("DelegateCall", delegate_index=number, args=args)

    def call_kernel(self, call: Value) -> None:
        if call.op == "getitem":  # the indices of `topk`, which are its second result
            self._indices[call] = self._indices[call.args[0]] + 1
            return
        overload, defaults = _KERNELS[call.op]
        given = (call.args[0], [-1 if is_dynamic(n) else n for n in call.shape]) if call.op == VIEW else call.args
        args = [self._argument(arg) for arg in (*given, *defaults)]
        # A tensor's kernel takes each result as an argument, and then once more as its return value.
        if call.op == UPDATE_CACHE:
            self._indices[call] = args[1]
            args += 2 * [self._lasting((1,), torch.float32)]
        elif call.op == TOP_K:
            pair = [self._lasting(call.shape, dtype) for dtype in (torch.float32, torch.int64)]
            self._indices[call] = pair[0]
            args += [*pair, self.add("TensorList", items=pair)]
        else:
            args += [self.index(call)] * (2 if call.shape else 1)
        name = "::".join(call.op.split(".")[:2])
        self._instruct(
            "KernelCall", op_index=self.operators.setdefault((name, overload), len(self.operators)), args=args
        )

    def _instruct(self, kind: str, **fields: Any) -> None:
        self.instructions.append({"instr_args_type": kind, "instr_args": fields})

    def _argument(self, arg: object) -> int:
        if isinstance(arg, list):
            kind = "TensorList" if isinstance(arg[0], Value) else "IntList"
            return self.add(kind, items=[self._argument(item) for item in arg])
        return self.index(arg) if isinstance(arg, Value) else self.literal(arg)

    def _declare(self, value: Value) -> int:
        if not value.shape:
            return self.literal(0)
        if value.op == "constant":
            return self._tensor(value.shape, value.dtype, data_buffer_idx=self._place(array_of(value)))
        if value.op == CACHE:
            return self._lasting(value.shape, value.dtype)
        size = self._size(value.shape, value.dtype)
        offset = self._free[size].pop() if self._free[size] else self._reserve(size)
        self._blocks[value] = size, offset
        return self._planned(value.shape, value.dtype, offset)

    def _lasting(self, shape: Dims, dtype: torch.dtype) -> int:
        return self._planned(shape, dtype, self._reserve(self._size(shape, dtype)))

    def _size(self, shape: Dims, dtype: torch.dtype) -> int:
        needed = math.prod(upper_bound(shape, self._step)) * dtype.itemsize + _OVERREAD
        return needed + -needed % _ALIGNMENT

    def _reserve(self, size: int) -> int:
        self.planned_bytes += size
        return self.planned_bytes - size

    def _planned(self, shape: Dims, dtype: torch.dtype, offset: int) -> int:
        high, low = divmod(offset, 2**32)
        place = {"memory_id": _ARENA, "memory_offset_low": low, "memory_offset_high": high}
        return self._tensor(shape, dtype, allocation_info=place)

    def _tensor(self, shape: Dims, dtype: torch.dtype, **storage: Any) -> int:
        return self.add(
            "Tensor",
            scalar_type=_TYPES[dtype],
            sizes=upper_bound(shape, self._step),
            dim_order=list(range(len(shape))),
            shape_dynamism="DYNAMIC_BOUND" if any(map(is_dynamic, shape)) else "STATIC",
            **storage,
        )
