"""Checks one target's written graphs against the program that they were lowered from."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from llmc.bundle.manifest import Manifest, StageEntry
from llmc.compiler.ir import Graph, Program
from llmc.compiler.progress import Advance
from llmc.errors import QualityError
from llmc.runtime.engines.base import Engine
from llmc.runtime.windows import Window
from llmc.targets.base import Build, Checking, Target
from llmc.verification.artifact import run_stage, run_whole
from llmc.verification.comparison import LogitError, Logits, Loss, compare, logit_error, rms, stage_error, summarize
from llmc.verification.interpreted import body_and_head, head_logits, interpret, run, run_in_int16
from llmc.verification.late_positions import Skip, SkippingEngine
from llmc.verification.near_ties import Routing, resolve_near_ties, rounding_effects
from llmc.verification.probe import MOST_TOKENS, new_tokens, phases, plan_late_probe, plan_probe
from llmc.verification.probe_recorder import ProbeRecorder

# The whole model gets a larger tolerance, because its stages' errors add up.
_WHOLE_MODEL_FACTOR = 2
_NOISE_FACTOR = 2
_FLEXIBLE_ROWS = 32
# The error that rounding the KV cache alone may cause in a stage.
_CACHE_TOLERANCE: dict[str | None, float] = {"fp16": 0.01, "int8": 0.1}
_LATE_TOKENS, _LATE_TOKENS_WHEN_SLOW = 8, 4


class Lowered(Protocol):
    @property
    def target(self) -> Target: ...
    @property
    def program(self) -> Program: ...
    @property
    def build(self) -> Build: ...


def checking_of(item: Lowered) -> Checking:
    return item.target.checking_for(item.program, item.build)


def probe_windows(target: Target) -> list[Window]:
    return plan_probe(target.options.shapes, target.checking().max_tokens)


def late_windows(target: Target) -> tuple[list[Window], int]:
    """Returns the steps that follow the probe's, and how many positions are skipped before them."""
    tokens = _LATE_TOKENS_WHEN_SLOW if target.checking().max_tokens else _LATE_TOKENS
    return plan_late_probe(probe_windows(target), tokens)


def whole_rows(item: Lowered) -> int:
    """Returns how many rows of logits to keep per flexible step. A few suffice if static graphs give the loss."""
    return _FLEXIBLE_ROWS if item.build.entry.stages else MOST_TOKENS


def stage_tolerance(item: Lowered) -> float:
    return max(checking_of(item).tolerance, _CACHE_TOLERANCE.get(item.target.options.cache_precision, 0))


def probe_recorder(item: Lowered, manifest: Manifest, ids: Tensor) -> ProbeRecorder:
    ids = ids[: probe_windows(item.target)[-1].end]
    return ProbeRecorder(manifest, ids, stage_tolerance(item), bool(checking_of(item).int8_block))


class LoweringCheck:
    """Runs the probe once, raises if the lowering is wrong, and measures the loss against `reference`."""

    def __init__(
        self, item: Lowered, engine: Engine, ids: Tensor, reference: Logits, checking: Checking | None = None
    ) -> None:
        """`checking` is the base model's, where `item` has an adapter merged into float weights."""
        self._item, self._engine, self._reference = item, engine, reference
        self._checking = checking or checking_of(item)
        self._tolerance = stage_tolerance(item)
        self.recorder = probe_recorder(item, engine.manifest, ids)
        self._windows = probe_windows(item.target)
        self._ids = ids[: self._windows[-1].end]
        self._loss = Loss(self._ids[None])
        self._phases = phases(self._windows)
        self._late, skipped = late_windows(item.target)
        leaves_gap = self._checking.positions_from_mask or _writes_at_positions(engine)
        self._skip = Skip(len(self._ids), skipped, leaves_gap)
        self._last_position = [*self._windows, *self._late][-1].end + skipped - 1

    def run(self, flexible: bool, advance: Advance) -> dict[str, Any]:
        """Returns the check's figures. `advance` gets fractions that add up to 1."""
        result: dict[str, Any] = {"shapes": [], "stages": [], "flexible": None}
        if self._engine.target.stages:
            result["stages"], expected = self._check_stages(advance)
            result["shapes"] = list(dict.fromkeys(str(window.shape) for window in self._windows))
            result["last_position"] = self._last_position
        else:
            result["last_position"] = len(self._ids) - 1
            expected = interpret(self._item.program, self._ids, advance)
            self.recorder.add_model(expected)
        if flexible:
            result["flexible"] = self._check_whole(expected)
        return result | summarize([self._loss])

    def _check_stages(self, advance: Advance) -> tuple[list[dict[str, Any]], Logits]:
        """Returns each stage's figures, and the interpreter's logits for the head's input.

        The engine and the interpreter both start from the engine's previous output, so errors do not accumulate.
        """
        graphs = {stage.name: stage.graph for stage in self._item.program.stages}
        stages = self._engine.target.stages
        total = sum(stage.weight_bytes + 1 for stage in stages)
        engine, early, windows = SkippingEngine(self._engine, self._skip), len(self._ids), [*self._windows, *self._late]
        x, column, found = self._ids[torch.arange(windows[-1].end) % early], 0, []
        for stage in stages:
            device = "cpu" if stage.name in self._checking.cpu_stages else self._checking.device
            if stage.role == "head":
                x = x[:early]  # a head reads no position
                [actual] = run_stage(self._engine, stage, device, [x], self._windows)
                figures = self._check_head(stage, graphs[stage.name], x, actual, column)
                column += actual.shape[1]
            elif stage.gives_logits:
                [actual] = run_stage(engine, stage, device, [x], windows, engine.place)
                final = run(graphs[stage.name], x, skip=self._skip)
                figures, x = self._check_chunk_with_head(stage, graphs[stage.name], x, final, actual), final[:early]
            else:
                [actual] = run_stage(engine, stage, device, [x], windows, engine.place)
                figures, x = self._check_body(stage, graphs[stage.name], x, actual), actual
            self.recorder.add_stage(stage, actual, figures["tolerance"])
            del actual
            found.append({"name": stage.name, "layers": stage.layers, "device": device, **figures})
            advance((stage.weight_bytes + 1) / total)
        return found, head_logits(body_and_head(self._item.program)[1], x)

    def _check_body(self, stage: StageEntry, graph: Graph, x: Tensor, actual: Tensor) -> dict[str, float]:
        interpreted = partial(run, graph, x, skip=self._skip)

        def errors_with(tried: Routing) -> Tensor:
            return stage_error(x, interpreted(routing=tried), actual)

        errors = errors_with(routing := Routing())
        if routing.choices and max(self._by_phase(errors, MOST_TOKENS).values()) > self._tolerance:
            imitated = partial(interpreted, self._checking.int8_block)
            errors, routing = resolve_near_ties(errors_with, self._tolerance, *rounding_effects(routing, imitated))

        def noise(block: int) -> Tensor:
            return stage_error(x, *(interpreted(size, routing=routing.repeated()) for size in (0, block)))

        def grid_noise(headroom: float) -> Tensor:
            return stage_error(x, interpreted(), run_in_int16(graph, x, self._skip, headroom))

        return self._judge(_describe(stage), errors, noise, grid_noise=grid_noise)

    def _check_head(self, stage: StageEntry, graph: Graph, x: Tensor, actual: Tensor, column: int) -> dict[str, float]:
        rows, expected, error = slice(0, len(x)), head_logits([graph], x), LogitError(len(x))
        compare(expected, rows, 0, actual, error)
        compare(self._reference, rows, column, actual, self._loss)

        def noise(block: int) -> Tensor:
            return logit_error(expected, head_logits([graph], x, block)).by_token(whole_rows=False)

        return self._judge(stage.name, error.by_token(whole_rows=False), noise)

    def _check_chunk_with_head(
        self, stage: StageEntry, graph: Graph, x: Tensor, final: Tensor, actual: Tensor
    ) -> dict[str, float]:
        """Checks a last chunk that includes the head. `final` is the interpreter's input to the head."""
        heads, early, error = body_and_head(self._item.program)[1], len(self._ids), LogitError(len(final))
        expected = head_logits(heads, final)
        compare(expected, slice(0, len(final)), 0, actual, error)
        compare(self._reference, slice(0, early), 0, actual[:early], self._loss)

        def noise(block: int) -> Tensor:
            return logit_error(expected, head_logits(heads, final, block)).by_token()

        def grid_noise(headroom: float) -> Tensor:
            return logit_error(expected, head_logits(heads, run_in_int16(graph, x, self._skip, headroom))).by_token()

        return self._judge(f"{_describe(stage)} with the head", error.by_token(), noise, grid_noise=grid_noise)

    def _check_whole(self, expected: Logits) -> dict[str, float]:
        keep, tolerance = whole_rows(self._item), _WHOLE_MODEL_FACTOR * self._tolerance
        logits = partial(interpret, self._item.program, self._ids)

        def errors_from(wanted: Logits, adds_loss: bool = False) -> Tensor:
            error = LogitError(len(self._ids))
            for rows, actual in run_whole(self._engine, [self._ids], new_tokens(self._windows), keep):
                compare(wanted, rows, 0, actual, error)
                if adds_loss:
                    compare(self._reference, rows, 0, actual, self._loss)
            return error.by_token()

        errors, routing = errors_from(expected, adds_loss=not self._engine.target.stages), Routing()
        if self._item.program.find("top_k") and max(self._by_phase(errors, keep).values()) > tolerance:
            logits(routing=routing)
            effects = rounding_effects(routing, partial(logits, int8_block=self._checking.int8_block))
            errors, routing = resolve_near_ties(lambda tried: errors_from(logits(routing=tried)), tolerance, *effects)

        def noise(block: int) -> Tensor:
            plain = routing.repeated()
            return logit_error(logits(routing=plain), logits(int8_block=block, routing=plain.repeated())).by_token()

        return self._judge(self._engine.target.flexible, errors, noise, _WHOLE_MODEL_FACTOR, keep)

    def _by_phase(self, errors: Tensor, last: int) -> dict[str, float]:
        parts = {phase: errors[rows][-last:] for phase, rows in self._phases.items()}
        parts[f"{self._windows[-1].shape}, late positions up to {self._last_position}"] = errors[self._skip.at :]
        return {phase: rms(part) for phase, part in parts.items() if len(part)}

    def _judge(
        self,
        part: str,
        errors: Tensor,
        noise: Callable[[int], Tensor],
        factor: float = 1,
        last: int = MOST_TOKENS,
        grid_noise: Callable[[float], Tensor] | None = None,
    ) -> dict[str, float]:
        """Returns the worst phase's error and the tolerance, or raises if the error exceeds it.

        Only the `last` tokens of each phase count. `noise` gives the errors that 8-bit activations alone cause, and
        `grid_noise` those of static 16-bit ones.
        """
        by_phase = partial(self._by_phase, last=last)
        found, tolerance = by_phase(errors), factor * self._tolerance
        error = max(found.values())
        # Some models lose ten times more than others to 8-bit activations, which is not the lowering's fault.
        if tolerance < error < math.inf and self._checking.int8_block:
            tolerance = max(tolerance, _NOISE_FACTOR * max(by_phase(noise(self._checking.int8_block)).values()))
        limits = dict.fromkeys(found, tolerance)
        # The empty slots before the late positions draw most of the attention, which leaves small, coarse values.
        if tolerance < error < math.inf and grid_noise and self._checking.int16_headroom:
            rounding = by_phase(grid_noise(self._checking.int16_headroom))
            limits = {phase: max(tolerance, _NOISE_FACTOR * rounding[phase]) for phase in found}
        phase = next((phase for phase in found if found[phase] > limits[phase]), max(found, key=found.__getitem__))
        error, tolerance = found[phase], limits[phase]
        if error > tolerance:
            problem = (
                f"is {error:.2%} from the quantized program on the same input, over the limit of {tolerance:.2%}"
                if math.isfinite(error)
                else "gives values that are not finite"
            )
            raise QualityError(
                f"Wrong lowering: the {self._item.target.name} target's {part}{_with_adapter(self._engine)} "
                f"{problem} ({phase}). "
                "The fault is in the target or its engine, not in quantization. More --chunks narrow it down, and "
                "another precision or target may avoid it. --no-verify keeps the bundle for study."
            )
        return {"error": error, "tolerance": tolerance}


def _with_adapter(engine: Engine) -> str:
    return "" if engine.adapter_name is None else f", with the adapter {engine.adapter_name},"


def _writes_at_positions(engine: Engine) -> bool:
    has_slots = any(stage.interface.find("slot") for stage in engine.target.stages)
    return engine.target.cache_form == "in_place" and not has_slots


def _describe(stage: StageEntry) -> str:
    if not stage.layers:
        return stage.name
    first, last = stage.layers[0], stage.layers[-1]
    return f"{stage.name} (layer {first})" if first == last else f"{stage.name} (layers {first} to {last})"
