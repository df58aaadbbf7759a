"""The long form of verification: a bundle against transformers, on windows of a text."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from llmc.bundle.manifest import SourceModel, StageEntry
from llmc.compiler.progress import Advance
from llmc.compiler.work_cache import WorkCache, digest
from llmc.runtime.engines.base import Engine
from llmc.runtime.windows import plan_windows
from llmc.verification.artifact import run_stage, run_whole
from llmc.verification.comparison import Logits, Loss, compare, drift
from llmc.verification.reference import Reference, States

_BATCH_TOKENS = 4096  # tokens per pass over the weights, which bounds the activations' memory
_DRIFT_TOKENS = 128
_WHOLE_STEP = 128

_KIND, _FILE = "reference", "states.safetensors"


def batches(ids: Tensor) -> tuple[Tensor, ...]:
    return ids.split(max(1, _BATCH_TOKENS // ids.shape[1]))


def reference_states(model: Reference, source: SourceModel, ids: Tensor, cache: WorkCache, advance: Advance) -> States:
    """Returns transformers' hidden states. They are cached, for other bundles of the same model and text."""
    key = digest(source.files, ids.tolist(), version("transformers"))
    if entry := cache.get(_KIND, key):
        saved = load_file(entry / _FILE)
        return States(saved.pop("final"), {int(layer): hidden for layer, hidden in saved.items()})
    states = model.run(ids, _DRIFT_TOKENS, lambda layers: advance(layers / model.layer_count))
    with cache.put(_KIND, key, f"{source.name}, {ids.numel():,} tokens") as folder:
        layers = {str(layer): hidden.contiguous() for layer, hidden in states.layers.items()}
        save_file({"final": states.final.contiguous(), **layers}, folder / _FILE)
    return states


def score_stages(
    engine: Engine, devices: Sequence[str], ids: Tensor, reference: Logits, loss: Loss, advance: Advance
) -> dict[str, Tensor]:
    """Runs the static graphs one stage at a time into `loss`. Returns each chunk's output for the first tokens."""
    stages, length = engine.target.stages, ids.shape[1]
    windows = plan_windows(engine.manifest.static_shapes, 0, length)
    total = len(ids) * sum(stage.weight_bytes + 1 for stage in stages)
    sequences, column, kept = list(ids), 0, {}
    for stage, device in zip(stages, devices, strict=True):
        outputs, width = [], 0
        for number, output in enumerate(run_stage(engine, stage, device, sequences, windows)):
            if stage.gives_logits:
                compare(reference, slice(number * length, (number + 1) * length), column, output, loss)
                width = output.shape[1]
            else:
                outputs.append(output)
            advance((stage.weight_bytes + 1) / total)
        sequences, column = outputs or sequences, column + width
        if stage.role == "chunk" and not stage.gives_logits:
            kept[stage.name] = outputs[0][:_DRIFT_TOKENS].clone()
    return kept


def score_whole(engine: Engine, ids: Tensor, reference: Logits, loss: Loss, advance: Advance) -> None:
    length = ids.shape[1]
    step = min(_WHOLE_STEP, engine.manifest.flexible_step)
    steps = [(start, min(start + step, length)) for start in range(0, length, step)]
    for rows, actual in run_whole(engine, list(ids), steps, _WHOLE_STEP):
        compare(reference, rows, 0, actual, loss)
        advance(len(actual) / ids.numel())


def chunk_errors(engine: Engine, outputs: dict[str, Tensor], states: States) -> list[dict[str, Any]]:
    """Returns the hidden state's error against transformers after each chunk, and how much that chunk added."""
    chunks = [stage for stage in engine.target.stages if stage.name in outputs]
    found: list[dict[str, Any]] = []
    for stage in chunks:
        actual, expected = outputs[stage.name], _state_after(stage, stage is chunks[-1], states)
        if expected is None or expected.shape[1] != actual.shape[1]:
            continue
        expected = expected[: len(actual)]
        if engine.manifest.recipe.get("rotate"):
            from llmc.passes.rotate import residual_rotation

            expected = expected @ residual_rotation(expected.shape[1])
        error = drift(expected, actual)
        before = found[-1]["error"] if found else 0.0
        found.append({"name": stage.name, "layers": stage.layers, "error": error, "added": error - before})
    return found


def _state_after(stage: StageEntry, last: bool, states: States) -> Tensor | None:
    return states.final if last else states.layers.get(max(stage.layers, default=-1))
