"""Keeps the first few tokens of the closing check's results, as the probe for `llmc verify --self-test`.

Attention is causal, so those tokens' results do not depend on the later ones, and any shape can replay them.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from torch import Tensor

from llmc.bundle.manifest import Manifest, StageEntry
from llmc.compiler.ir import Program
from llmc.runtime.self_test.probe import PROBE_TOKENS, Expected, Probe, sketch
from llmc.verification.comparison import Logits, column_ranges
from llmc.verification.interpreted import body_and_head, head_logits, interpret, run

# The limits are wider than the check's, because the recorded result may itself be a tolerance from the exact one.
_STAGE_FACTOR, _MODEL_FACTOR = 1.5, 3
# Two runs that round activations to 8 bits differently drift apart layer by layer, in some models by a quarter.
_INT8_MODEL_LIMIT = 0.4


class ProbeRecorder:
    def __init__(self, manifest: Manifest, ids: Tensor, tolerance: float, int8_activations: bool) -> None:
        self._manifest, self._ids, self._tolerance = manifest, ids, tolerance
        self._model_limit = max(_MODEL_FACTOR * tolerance, _INT8_MODEL_LIMIT if int8_activations else 0)
        self._length = len(ids)
        self._stages: dict[str, Expected] = {}
        self._logits: list[np.ndarray] = []

    def add_stage(self, stage: StageEntry, output: Tensor, tolerance: float) -> None:
        rows = output[: min(PROBE_TOKENS, len(self._ids))].numpy().copy()
        if stage.gives_logits:
            self._logits.append(rows)
            rows = sketch(rows)
        else:
            self._length = len(output)  # the length selects LongRoPE's tables
        self._stages[stage.name] = Expected(rows, _rounded(_STAGE_FACTOR * tolerance))

    def add_model(self, logits: Logits) -> None:
        """Records the whole model's logits, for a target with no stages."""
        self._logits = [_first_rows(logits).numpy()]

    def interpret(self, program: Program, stages: list[StageEntry]) -> None:
        """Takes every result from the interpreter, for a target that the export cannot run."""
        if not stages:  # use all the tokens, as the check does, so that the probe does not depend on the memory budget
            self.add_model(interpret(program, self._ids))
        graphs, x = {stage.name: stage.graph for stage in program.stages}, self._ids[:PROBE_TOKENS]
        for stage in stages:
            if stage.role == "head":
                self.add_stage(stage, _first_rows(head_logits([graphs[stage.name]], x)), self._tolerance)
            elif stage.gives_logits:
                logits = head_logits(body_and_head(program)[1], run(graphs[stage.name], x))
                self.add_stage(stage, _first_rows(logits), self._tolerance)
            else:
                self.add_stage(stage, x := run(graphs[stage.name], x), self._tolerance)

    def write(self, path: Path) -> None:
        model = Expected(sketch(np.concatenate(self._logits, 1), centred=True), _rounded(self._model_limit))
        offset = self._manifest.position_offset(self._length)
        Probe(self._ids[:PROBE_TOKENS].numpy(), offset, self._stages, model).write(path)


def _first_rows(logits: Logits) -> Tensor:
    count = min(PROBE_TOKENS, len(logits.final))
    rows = logits.final.new_empty(count, logits.columns)
    for start, stop in column_ranges(count, logits.columns):
        rows[:, start:stop] = logits.block(slice(0, count), start, stop)
    return rows


def _rounded(limit: float) -> float:
    """Rounds to two significant digits, so that noise in a measured tolerance does not change the bundle."""
    return float(f"{limit:.2g}")
