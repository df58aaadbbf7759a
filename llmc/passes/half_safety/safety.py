"""The `half_safety` pass: it measures each value, rescales those that float16 cannot hold, or refuses the model."""

from __future__ import annotations

import logging
import math
import random
from dataclasses import dataclass, replace

from llmc.compiler.calibration import Calibration
from llmc.compiler.ir import Graph, Node, Program
from llmc.compiler.pipeline import Context, Pass
from llmc.compiler.structure import table_positions
from llmc.passes.activations.measuring import measure_with_adapters
from llmc.passes.half_safety.key_bias import centre_key_biases
from llmc.passes.half_safety.limits import LARGEST_SCORE, Float16Error, refusal
from llmc.passes.half_safety.meter import Figures, HalfMeter, worst_of
from llmc.passes.half_safety.rescaling import Rescaling
from llmc.passes.half_safety.uniform import uniform_rescaling

log = logging.getLogger("llmc")

# The fractions of a query's attention weight, moved by rounding, above which llmc warns and refuses.
_NOTABLE_SHIFT, _RUINOUS_SHIFT = 0.03, 0.25
_RANDOM_WINDOW = 256


@dataclass(frozen=True)
class HalfSafety(Pass):
    """Rescales activations to keep them inside float16's range, or refuses the model and names the layer.

    h = add(h, linear(x)); norm(h, eps)  ->  h = add(h * c, linear(x * c)); norm(h * d, eps * (c * d)**2)

    The factors are powers of two, chosen from `tokens` calibration tokens, or from random ones where an export has no
    calibration text. The logits stay the same, and no matrix is touched.
    """

    tokens: int = 2048
    uniform: bool = False  # layers of one structure share their factors, for a compiler that folds equal layers
    required: bool = True  # if not, a model that cannot be rescaled gets a warning and stays as it is
    random_tokens: bool = False  # for a model that has no tokenizer to read the calibration text with

    def run(self, program: Program, context: Context) -> Program:
        if context.planning:
            return program
        try:
            return self._rescaled(program, replace(context, load_calibration=None) if self.random_tokens else context)
        except Float16Error as error:
            if self.required:
                raise
            log.warning("%s Run this model on a CPU only.", error.cause)
            return program

    def _rescaled(self, program: Program, context: Context) -> Program:
        graph, centred = centre_key_biases(program.graph)
        source = "calibration text" if context.load_calibration else "random tokens"
        if not context.load_calibration:
            log.warning("With no calibration text, the ranges for float16 are measured on random tokens.")
            made_up = self._random_calibration(graph, context)
            context = replace(context, load_calibration=lambda: made_up)
        measured = measure_with_adapters(graph, context, self.tokens, HalfMeter)
        figures = {node: worst_of([Figures(*items) for items in runs]) for node, runs in measured.items()}
        for node in graph:
            _check(node, figures[node])
        rescaling = (uniform_rescaling if self.uniform else Rescaling)(graph, figures)
        context.findings["float16"] = {
            "measured_on": source,
            "largest_value": max(item.peak for item in figures.values()),
            "largest_score": max(item.score for item in figures.values()),
            "smallest_factor": min(rescaling.factors.values()),
            "scaled_norms": rescaling.scaled_norms,
            "self_scaling_norms": rescaling.self_scaling_norms,
            "centred_keys": centred,
        }
        return Program.of(rescaling.result)

    def _random_calibration(self, graph: Graph, context: Context) -> Calibration:
        window = min(_RANDOM_WINDOW, table_positions(graph) or _RANDOM_WINDOW)
        vocabulary, generator = range(graph.find("embedding")[0].weight.rows), random.Random(0)
        sequences = [generator.choices(vocabulary, k=window) for _ in range(max(1, self.tokens // window))]
        return Calibration(sequences, context.cache, context.progress)


def _check(node: Node, seen: Figures) -> None:
    if not math.isfinite(seen.peak):
        raise refusal(node, f"its {node.op} gives NaN or infinity even in float32")
    if seen.score > LARGEST_SCORE:
        raise refusal(node, f"its attention scores reach {seen.score:.3g}, and softmax cannot take them scaled down")
    moved = f"its attention scores reach {seen.score:.3g}, where rounding moves {seen.shift:.0%} of the attention"
    if seen.shift > _RUINOUS_SHIFT:
        raise refusal(node, moved)
    if seen.shift > _NOTABLE_SHIFT:
        log.warning("%s loses accuracy in float16: %s.", node.where, moved)
