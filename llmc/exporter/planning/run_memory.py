"""Predicts the memory that `llmc run` takes with a full KV cache, on the graphs that it runs by default."""

from __future__ import annotations

from llmc.bundle.manifest import TargetEntry
from llmc.compiler.ir import Graph, Node, Program, Stage
from llmc.compiler.structure import chain
from llmc.runtime.stages import most_loaded
from llmc.runtime.state.checkpoints import MOST_CHECKPOINTS
from llmc.shapes import MAX_DRAFT_STEP, Shape, flexible_step, largest_cache
from llmc.targets.base import Target
from llmc.targets.tables import large_tables, mapped_bytes
from llmc.units import MIB
from llmc.verification.costs import adapter_memory
from llmc.verification.interpreted import body_and_head

_FLOAT = 4
_PYTHON = 90 * MIB  # with NumPy, the engine's package and the chat template's process
_TOKENIZER_BYTES_PER_TOKEN = 900


def state_bytes(target: Target, program: Program, entry: TargetEntry) -> int:
    """Returns the size of all state with a full cache. A target that does not declare its type is taken as float32."""
    context = largest_cache(target.options.shapes)
    declared = entry.state_bytes(context)
    return declared or _FLOAT * sum(state.elements(context) for node in program.find() for state in node.states)


def run_memory(target: Target, program: Program, entry: TargetEntry) -> int:
    """Returns the predicted peak, the state included."""
    vocabulary = program.vocabulary
    states = entry.interface.states if entry.flexible else entry.static_states
    copies = {"append": 0, "ring": MOST_CHECKPOINTS, "recurrent": MOST_CHECKPOINTS + 1}  # one more before each draft
    snapshots = sum(copies[state.kind] * (state.nbytes(largest_cache(target.options.shapes)) or 0) for state in states)
    engine = _flexible_memory(target, program) if entry.flexible else _static_memory(target, program)
    text = (_TOKENIZER_BYTES_PER_TOKEN + 2 * _FLOAT * MAX_DRAFT_STEP) * vocabulary
    return _PYTHON + text + engine + state_bytes(target, program, entry) + snapshots + adapter_memory(program)


def _flexible_memory(target: Target, program: Program) -> int:
    (embedding, *layers), heads = body_and_head(program)
    widest = Shape(flexible_step(target.options.shapes), largest_cache(target.options.shapes))
    stages = [Stage("body", "chunk", chain(layers), (widest,)), *(Stage("head", "head", head) for head in heads)]
    tables = large_tables(program)
    rows = sum(
        mapped_bytes(weight, widest.cache) if weight in tables else weight.nbytes for weight in embedding.weights
    )
    return _once(target) + rows + sum(_own(target, stage) for stage in stages)


def _static_memory(target: Target, program: Program) -> int:
    """Generation runs only the head's one-token graphs."""
    loaded = {stage.name: most_loaded(list(stage.shapes)) for stage in program.with_role("chunk")}
    return _once(target) + sum(loaded.get(stage.name, 1) * _own(target, stage) for stage in program.stages)


def _own(target: Target, stage: Stage) -> int:
    return max(target.device_memory(stage) - _once(target), 0)


def _once(target: Target) -> int:
    """The part of a stage's memory that is the engine's own, and is shared by all stages."""
    empty = Graph(Node("input", attrs={"shape": (1,)}))
    return target.device_memory(Stage("empty", "chunk", empty, (Shape(1, 1),)))
