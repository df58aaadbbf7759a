"""Estimates how long each phase of an export takes from an empty cache, from shapes and a brief timing of this machine.

The constants are CPU seconds on one core of the reference machine in docs/memory.md.
"""

from __future__ import annotations

from dataclasses import dataclass

from llmc.compiler.calibration.costs import body_groups
from llmc.compiler.ir import Graph
from llmc.compiler.linalg import rough_dtype
from llmc.compiler.structure import active_elements, matrix_nodes
from llmc.exporter.compilation import Compilation, Lowered
from llmc.exporter.planning import machine
from llmc.inputs.options import ExportOptions
from llmc.passes.activations import BalanceCache, ObserveRanges, ShrinkFirstToken
from llmc.passes.half_safety import HalfSafety
from llmc.passes.quantize.gptq.row_feedback import GRADIENT_TOKENS
from llmc.passes.quantize.sensitivity import SENSITIVITY_TOKENS
from llmc.verification.lowering import checking_of, probe_windows

_PER_FLOP = 1.2e-11
_PER_ACTIVATION = 2e-9  # per element of a node's value, per token
_PER_READ = 2e-9  # per weight read and widened to float32
_PER_ROUNDING = 4e-9  # per weight read and rounded
_PER_FITTING = 1e-7  # per weight in GPTQ's search
_PER_VENDOR_FITTING = 1e-6  # per weight in a target's own method; measured on NNCF
_PER_LOGIT = 2.5e-8  # in all of the check's comparisons
_PER_LOADED_NODE = 5e-4
_PER_HASHED_BYTE = 1e-9
_BFLOAT16_SHARE = 0.4  # of float32's time, on a CPU with bfloat16 instructions
_SERIAL_SHARE = 0.15  # of torch's work, which more cores do not shorten
_OPENING_TOKENS = 400  # the tokens that a range-measuring pass runs besides its calibration tokens


@dataclass(frozen=True)
class _Work:
    products: float = 0.0  # seconds in matrix products
    other: float = 0.0

    def __add__(self, more: _Work) -> _Work:
        return _Work(self.products + more.products, self.other + more.other)

    def __mul__(self, times: float) -> _Work:
        return _Work(times * self.products, times * self.other)


def plan_seconds(
    compiled: Compilation, options: ExportOptions, tokens: int, mixes_precision: bool, workers: int
) -> dict[str, float]:
    """Returns the seconds of each phase that follows planning. A download is not counted."""
    graph, slowness = compiled.float_program.graph, machine.slowness()
    sharing = _SERIAL_SHARE + (1 - _SERIAL_SHARE) / machine.torch_cores()

    def seconds(work: _Work) -> float:
        return sharing * (work.products * machine.product_slowness() + work.other * slowness)

    phases, models = {}, 1 + len(options.adapters)  # ranges are measured, and targets checked, with each adapter
    if tokens:
        measuring = (_measuring(graph, item, tokens) * models for item in compiled.lowered)
        phases["calibration"] = seconds(sum(measuring, _quantizing(graph, options, tokens, mixes_precision)))
    stored = sum(2 * weight.size for weight in graph.weights) + sum(item.size for item in compiled.lowered)
    at_once = min(workers, machine.usable_cores())
    phases["writing"] = slowness * (_PER_HASHED_BYTE * stored + sum(_jobs(item, at_once) for item in compiled.lowered))
    if options.verify:
        longest = max(probe_windows(item.target)[-1].end for item in compiled.lowered)
        checks = [item for item in compiled.lowered if checking_of(item).runs]
        engines = slowness * sum(item.target.checking_seconds(item.program) for item in checks)
        phases["verification"] = models * (engines + seconds(sum(map(_checking, checks), _forward(graph, longest) * 2)))
    return {name: round(value, 1) for name, value in phases.items()}


def _forward(graph: Graph, tokens: int, per_weight: float = _PER_READ) -> _Work:
    """Returns the work of one forward pass in the interpreter."""
    matrices = sum(node.weight.size for node in matrix_nodes(graph))
    active = sum(map(active_elements, matrix_nodes(graph)))
    values = sum(node.size for node in graph if not node.is_table and node.op != "reshape")
    return _Work(2 * tokens * active * _PER_FLOP, tokens * values * _PER_ACTIVATION + matrices * per_weight)


def _quantizing(graph: Graph, options: ExportOptions, tokens: int, mixes_precision: bool) -> _Work:
    # For each group of matrices or each expert: its width, its rows, and the share of the tokens that reach it.
    groups = [
        (first.weight.shape[1], sum(node.weight.rows for node in group) // first.experts, share)
        for group in body_groups(graph)
        for first in group[:1]
        for share in [active_elements(first) / first.weight.size] * first.experts
    ]
    weights = sum(width * rows for width, rows, _ in groups)
    active = sum(width * rows * share for width, rows, share in groups)
    values = sum(node.size for node in graph if node.layer is not None and not node.is_table and node.op != "reshape")
    body = _Work(2 * active * _PER_FLOP, values * _PER_ACTIVATION)  # for one token
    work = body * (5 * min(tokens, SENSITIVITY_TOKENS) if mixes_precision else 0)
    work += body * (5 * min(tokens, GRADIENT_TOKENS) if options.refine else 0)
    if options.resolved_method == "rtn":
        return work
    if options.resolved_method != "gptq":
        return work + body * tokens + _Work(other=weights * _PER_VENDOR_FITTING)
    rough = _BFLOAT16_SHARE if rough_dtype("cpu").itemsize == 2 else 1
    # For each group: the Hessian, the drift between the two streams, the Cholesky factor and the solver.
    flops = sum(
        share * tokens * width * (width + 2 * min(width, (1 + rough) * rows)) + width**3 / 3 + 8 * rows * width**2
        for width, rows, share in groups
    )
    streams = _Work(rough * body.products, body.other) * (2 * tokens)
    return work + streams + _Work(flops * _PER_FLOP, weights * _PER_FITTING)


def _measuring(graph: Graph, item: Lowered, tokens: int) -> _Work:
    """Returns the work of the passes that measure a target's activation ranges."""
    work = _Work()
    for step in item.target.passes():
        if isinstance(step, ShrinkFirstToken | BalanceCache | ObserveRanges | HalfSafety):
            count = min(tokens, getattr(step, "tokens", _OPENING_TOKENS)) + _OPENING_TOKENS
            work += _forward(graph, count, _PER_ROUNDING)
    return work


def _jobs(item: Lowered, at_once: int) -> float:
    work = [job.work for job in item.build.jobs]
    return max([sum(work) / at_once, *work])


def _checking(item: Lowered) -> _Work:
    """Returns the work of checking one target: the interpreter, the engine, and the comparisons of logits."""
    tokens, work = probe_windows(item.target)[-1].end, _Work()
    for stage in item.program.stages:
        loads = (len(stage.shapes) + 2) * len(stage.graph.nodes) * _PER_LOADED_NODE
        work += _forward(stage.graph, tokens, _PER_ROUNDING) * 2.5 + _Work(other=loads)
    vocabulary = item.program.vocabulary
    return work + _Work(other=tokens * vocabulary * _PER_LOGIT)
