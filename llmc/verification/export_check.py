"""The closing check of every export. It compares the trace, the lowering and the quantization separately."""

from __future__ import annotations

import json
import logging
import math
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.adapters import Adapter, with_adapter
from llmc.compiler.heap import release_memory
from llmc.compiler.ir import Program
from llmc.compiler.pipeline import Context
from llmc.compiler.progress import Advance
from llmc.compiler.trace import SourceNetwork
from llmc.compiler.work_cache import digest
from llmc.errors import QualityError
from llmc.runtime.bundle import Bundle
from llmc.runtime.engines import open_engine
from llmc.runtime.self_test.probe import PROBE_NAME
from llmc.targets.base import Build, Target
from llmc.units import format_memory
from llmc.verification.comparison import Logits, logit_error, rms
from llmc.verification.costs import runs_whole, whole_memory
from llmc.verification.gates import check_kl, warn_of_large_loss
from llmc.verification.interpreted import interpret
from llmc.verification.lowering import Lowered, LoweringCheck, checking_of, probe_recorder, probe_windows
from llmc.verification.near_ties import Routing, resolve_near_ties
from llmc.verification.probe import sample_ids
from llmc.verification.reference import Reference
from llmc.verification.sample_reply import sample_reply
from llmc.verification.verdict import verdict

log = logging.getLogger("llmc")

TRACE_TOLERANCE = 1e-3

_SAMPLE_SHARE = 0.35  # the time limit of the sample reply, as a fraction of the target's check
_KIND, _FILE = "verification", "result.json"


@dataclass(frozen=True)
class Subject:
    """An export's bundle, with the source model and the programs that it was made from."""

    bundle: Bundle
    source: SourceNetwork
    traced: Program
    float_program: Program  # after every pass that comes before quantization
    lowered: Sequence[Lowered]
    changed_by: Sequence[str] = ()  # the passes that change the model on purpose
    adapters: Mapping[str, Adapter] = field(default_factory=dict)  # those that are chosen at run time

    def with_adapter(self, name: str) -> Subject:
        """Returns the source model and the programs as they compute with one of the adapters."""
        return replace(
            self,
            source=self.adapters[name].merged_into(self.source),
            traced=with_adapter(self.traced, name),
            float_program=with_adapter(self.float_program, name),
            lowered=[_Adapted(item.target, with_adapter(item.program, name), item.build) for item in self.lowered],
        )


@dataclass(frozen=True)
class _Adapted:
    target: Target
    program: Program
    build: Build


def verify_export(subject: Subject, context: Context, room: int, max_kl: float | None = None) -> dict[str, Any]:
    """Returns the report's `verification`, and writes the self-test's probe into each target's folder.

    `room` must be the value that was passed to `verification_memory` in the plan.
    """
    whole = {item.target.name: runs_whole(item, room) for item in subject.lowered}
    ids = sample_ids(subject.bundle, max(probe_windows(item.target)[-1].end for item in subject.lowered))
    key = _key(subject, ids, whole)
    probes = {f"{name}.npz": subject.bundle.path / name / PROBE_NAME for name in whole}
    if entry := context.cache.get(_KIND, key):
        result: dict[str, Any] = json.loads((entry / _FILE).read_bytes())
        for name, probe in probes.items():
            shutil.copyfile(entry / name, probe)
    else:
        result = _measure(subject, torch.tensor(ids), whole, context)
        with context.cache.put(_KIND, key, subject.bundle.manifest.model.name) as folder:
            (folder / _FILE).write_text(json.dumps(result))
            for name, probe in probes.items():
                shutil.copyfile(probe, folder / name)
    for name, found in result["targets"].items():
        if found["ran"]:
            check_kl(name, found, max_kl)
            if max_kl is None:
                warn_of_large_loss(name, found)
        elif max_kl is not None:
            raise QualityError(
                f"--max-kl cannot be checked, because the {name} target was not run. {found['note']} "
                "Export without the limit, then run `llmc verify --max-kl` where the bundle can run."
            )
        else:
            log.warning("The %s target was not run, so it is not verified. %s", name, found["note"])
    return result | {"max_kl": max_kl, "cached": entry is not None}


def _key(subject: Subject, ids: list[int], whole: dict[str, bool]) -> str:
    programs = [subject.traced, subject.float_program, *(item.program for item in subject.lowered)]
    return digest(
        asdict(subject.bundle.manifest),  # the hashes of the bundle's files and of the source's, and the versions
        [[stage.graph.key for stage in program.stages] for program in programs],
        [asdict(checking_of(item)) for item in subject.lowered],
        [ids, whole, list(subject.changed_by), PROBE_NAME],
    )


def _measure(subject: Subject, ids: Tensor, whole: dict[str, bool], context: Context) -> dict[str, Any]:
    reference, error = _check_trace(subject, ids, context)
    targets = {
        item.target.name: _check_target(subject.bundle, item, ids, reference, whole[item.target.name], context)
        for item in subject.lowered
    }
    for adapter in subject.adapters:
        adapted = subject.with_adapter(adapter)
        reference, adapted_error = _check_trace(adapted, ids, context, adapter)
        error = max(error, adapted_error)
        for item, base in zip(adapted.lowered, subject.lowered, strict=True):
            if (found := targets[name := item.target.name])["ran"]:
                with context.progress.task(f"Verifying {name} with {adapter}", 1) as advance:
                    engine = open_engine(subject.bundle, name)
                    engine.use_adapter(adapter)
                    check = LoweringCheck(item, engine, ids, reference, checking_of(base))
                    found.setdefault("adapters", {})[adapter] = check.run(whole[name], advance)
                    del check, engine
                    release_memory()
    return {
        "tokens": len(ids),
        "trace": {"error": error, "tolerance": TRACE_TOLERANCE},
        "changed_by": list(subject.changed_by),
        "reference": "the float program" if subject.changed_by else "transformers",
        "targets": targets,
    }


def _check_trace(subject: Subject, ids: Tensor, context: Context, adapter: str = "") -> tuple[Logits, float]:
    """Returns the logits to measure the loss against, and the float program's error. Raises if that is too large."""
    release_memory()
    title = f"Verifying the adapter {adapter}" if adapter else "Verifying the trace"
    with context.progress.task(title, 3 if subject.changed_by else 2) as advance:
        model = Reference(subject.source)
        states = model.run(ids[None], advance=lambda layers: advance(layers / model.layer_count))
        reference = Logits(states.final, model.vocabulary, model.logits)
        checked = subject.traced if subject.changed_by else subject.float_program
        error = _distance(reference, checked, ids, advance)
        if error > TRACE_TOLERANCE and adapter:
            raise _wrong_adapter(adapter, error)
        if error > TRACE_TOLERANCE:
            raise _wrong_program(subject, error, _distance(reference, subject.traced, ids))
        if subject.changed_by:
            reference = interpret(subject.float_program, ids, advance)
    release_memory()
    return reference, error


def _distance(expected: Logits, program: Program, ids: Tensor, advance: Advance = lambda _: None) -> float:
    """Returns the largest logit error of any token."""

    def errors(routing: Routing) -> Tensor:
        actual = interpret(program, ids, (lambda _: None) if routing.swaps else advance, routing=routing)
        if expected.columns != actual.columns:
            return torch.full(ids.shape, math.inf)
        return logit_error(expected, actual).by_token()

    return rms(resolve_near_ties(errors, TRACE_TOLERANCE)[0].max())


def _wrong_program(subject: Subject, error: float, traced_error: float) -> QualityError:
    limit = f"over the limit of {TRACE_TOLERANCE:.1%}"
    if traced_error > TRACE_TOLERANCE:
        return QualityError(
            f"Wrong trace: llmc's trace of this {subject.source.model_type} model gives logits {traced_error:.2%} "
            f"from those of transformers, {limit}. The model does something that llmc misreads, so no export of it "
            "would be right. Report it, with its config.json."
        )
    return QualityError(
        f"Wrong pass: the model as traced matches transformers, but after the passes its logits are {error:.2%} away, "
        f"{limit}. If a pass of yours means to change the model, give it `changes_model = True`. "
        "Otherwise --dump-ir shows what each pass did."
    )


def _wrong_adapter(adapter: str, error: float) -> QualityError:
    return QualityError(
        f"Wrong adapter: the base model matches transformers, but with the adapter {adapter} the logits are "
        f"{error:.2%} away, over the limit of {TRACE_TOLERANCE:.1%}. If a pass of yours rescales or reorders a matrix, "
        "have it do the same to the adapters, with `node.with_factors`. Otherwise use --merge-adapter."
    )


def _check_target(
    bundle: Bundle, item: Lowered, ids: Tensor, reference: Logits, whole: bool, context: Context
) -> dict[str, Any]:
    name, checking, entry = item.target.name, checking_of(item), item.build.entry
    if not checking.runs:
        _interpret_probe(bundle, item, ids)
        return {"ran": False, "note": checking.note}
    notes = [checking.note]
    if entry.flexible and not whole:
        notes.append(
            f"{entry.flexible} can only be loaded whole, which takes about {format_memory(whole_memory(item))}, so it "
            f"was not run. `llmc verify{' --flexible' if entry.stages else ''}` runs it."
        )
    note = " ".join(filter(None, notes))
    if not entry.stages and not whole:
        _interpret_probe(bundle, item, ids)
        return {"ran": False, "note": f"{note} An export also runs it if --max-memory and the machine allow."}
    with context.progress.task(f"Verifying {name}", 1) as advance:
        engine, began = open_engine(bundle, name), time.monotonic()
        check = LoweringCheck(item, engine, ids, reference)
        found = check.run(whole, advance)
        check.recorder.write(bundle.path / name / PROBE_NAME)
        del check
        release_memory()
    found["verdict"] = verdict(found["kl"], bundle.manifest.recipe, bundle.manifest.precision)
    with context.progress.task(f"Sampling {name}"):
        found["sample"] = sample_reply(bundle, item, engine, whole, _SAMPLE_SHARE * (time.monotonic() - began))
    return {"ran": True, "device": checking.device, "note": note, **found}


def _interpret_probe(bundle: Bundle, item: Lowered, ids: Tensor) -> None:
    """Writes the self-test's probe from the interpreter's results, for a target that the export cannot run."""
    recorder = probe_recorder(item, bundle.manifest, ids)
    recorder.interpret(item.program, item.build.entry.stages)
    recorder.write(bundle.path / item.target.name / PROBE_NAME)
    release_memory()
