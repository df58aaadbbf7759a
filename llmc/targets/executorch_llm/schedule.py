"""Splits a method between XNNPACK and ExecuTorch's own kernels, in as few XNNPACK calls as possible."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import torch

from llmc.targets.executorch.values import Method, Value, reachable
from llmc.targets.executorch_llm import xnnpack
from llmc.targets.executorch_llm.forward import CACHE


@dataclass(frozen=True)
class Partition:
    """The calls that one call of XNNPACK runs."""

    calls: list[Value]
    operands: list[Value]
    results: list[Value]


def schedule(method: Method) -> list[Value | Partition]:
    """Returns kernel calls and partitions in running order. Each call runs as early as its operands allow."""
    rounds: dict[Value, int] = {}  # kernels run in the even rounds, and XNNPACK in the odd ones
    members: dict[int, list[Value]] = defaultdict(list)
    for call in reachable(method.outputs):
        if call.is_call and call.op != CACHE:
            earliest = max((rounds.get(operand, 0) for operand in call.operands), default=0)
            rounds[call] = earliest + (earliest % 2 != _is_delegated(call))
            members[rounds[call]].append(call)
    crossing = {x for call in rounds for x in call.operands if rounds.get(x) != rounds[call]} | {*method.outputs}
    steps: list[Value | Partition] = []
    for number, calls in sorted(members.items()):
        if number % 2 == 0:
            steps += calls
            continue
        read = dict.fromkeys(x for call in calls for x in call.operands)
        operands = [x for x in read if x.op != "constant" and rounds.get(x) != number]
        steps.append(Partition(calls, operands, [call for call in calls if call in crossing]))
    return steps


def _is_delegated(call: Value) -> bool:
    return call.op in xnnpack.OPS and call.dtype == torch.float32
