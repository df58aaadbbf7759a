"""Runs `llmc export`, and prints its plan or its closing summary."""

from __future__ import annotations

import logging
import shlex
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from llmc.cli.common import print_json, write_text
from llmc.cli.imports import lean_imports
from llmc.cli.progress import progress_display
from llmc.inputs.options import ExportOptions
from llmc.runtime.bundle import Bundle
from llmc.units import format_duration, format_memory, format_run_memory, format_size

if TYPE_CHECKING:
    from llmc.exporter.planning.plan import Plan

log = logging.getLogger("llmc")


def run_and_report(options: ExportOptions, as_json: bool) -> None:
    began = time.monotonic()
    with lean_imports(options.trust_remote_code):
        from llmc.exporter.driver import Export

    with Export(options, progress_display()) as work:
        plan = work.plan()
        if options.dry_run:
            print_json(plan.to_json()) if as_json else _print(_plan_lines(plan))
            return
        memory, disk = format_memory(plan.peak_memory), format_size(plan.disk_bytes)
        log.info("This export needs up to %s of memory and %s of disk, and %s.", memory, disk, _about(plan.seconds))
        bundle = work.run()
    report = bundle.report
    summary = {
        "output": str(plan.output),
        "size": bundle.size,
        "seconds": round(time.monotonic() - began, 2),
        "peak_memory": work.monitor.peak,
        "predicted_peak_memory": plan.peak_memory,
        "predicted_seconds": plan.seconds,
        "targets": {target["name"]: {key: target[key] for key in ("size", "computes")} for target in report["targets"]},
        "verification": report["verification"],
    }
    print_json(summary) if as_json else _print(_summary_lines(bundle, plan, summary))


def _print(lines: Iterator[str]) -> None:
    write_text("".join(f"{line}\n" for line in lines))


def _plan_lines(plan: Plan) -> Iterator[str]:
    yield f"{plan.model}: {plan.layers} layers, {plan.parameters / 1e6:,.0f}M parameters"
    calibration = f", calibrated on {plan.calibration_tokens:,} tokens" if plan.calibration_tokens else ""
    yield f"{plan.precision} by {plan.method}{calibration}; shapes {', '.join(plan.shapes)}"
    if plan.quantized_source:
        yield plan.quantized_source
    for target in plan.targets:
        yield f"\n{target.name}: {format_size(target.size)} ({target.computes})"
        for stage in target.stages:
            layers = f"layers {stage.layers[0]}-{stage.layers[-1]}" if stage.layers else ""
            yield f"  {f'{stage.name:<12}{layers}':<28}{format_size(stage.weight_bytes):>10}"
        for name, size in target.other_bytes.items():
            yield f"  {name:<28}{format_size(size):>10}"
        yield f"  {format_run_memory(target.run_memory, target.state_bytes)}"
    phases = ", ".join(f"{name} {format_memory(size)}" for name, size in plan.memory.phases.items())
    yield f"\nPredicted peak memory: {format_memory(plan.peak_memory)} ({phases})"
    uses = {"bundle": plan.bundle_bytes, "cache": plan.cache_bytes, "download": plan.download_bytes}
    parts = ", ".join(f"{use} {format_size(size)}" for use, size in uses.items() if size)
    yield f"Predicted disk: {format_size(plan.disk_bytes)} ({parts})"
    times = ", ".join(f"{name} {format_duration(seconds)}" for name, seconds in plan.phase_seconds.items())
    yield f"Estimated time: {_about(plan.seconds)}{' after the download' if plan.download_bytes else ''} ({times})"


def _about(seconds: float) -> str:
    if seconds < 90:
        return f"about {max(1, round(seconds))} s"
    return f"about {round(seconds / 60)} min" if seconds < 5400 else f"about {seconds / 3600:.1f} h"


def _summary_lines(bundle: Bundle, plan: Plan, summary: dict[str, Any]) -> Iterator[str]:
    yield f"Exported {plan.model} to {plan.output}"
    yield f"  size         {format_size(summary['size'])}"
    yield f"  time         {format_duration(summary['seconds'])}"
    yield f"  peak memory  {format_memory(summary['peak_memory'])} (predicted {format_memory(plan.peak_memory)})"
    yield from _verification_lines(summary["verification"])
    if (bundle.path / "tokenizer.json").exists():
        yield f'Next: llmc run {shlex.quote(str(plan.output))} "What is the capital of France?"'
    else:
        yield f"Next: llmc inspect {shlex.quote(str(plan.output))}"


def _verification_lines(verification: dict[str, Any] | None) -> Iterator[str]:
    if verification is None:
        yield "  not verified"
        return
    for name, found in verification["targets"].items():
        if found["ran"]:
            loss = f"KL {found['kl']:.4f}, top-1 {found['top1']:.0%} over {found['tokens']} tokens"
            yield f"  verified     {name}: {loss}, against {verification['reference']}"
            for adapter, figures in found.get("adapters", {}).items():
                yield f"               with the adapter {adapter}: KL {figures['kl']:.4f}, top-1 {figures['top1']:.0%}"
        else:
            yield f"  not verified {name}"
        if found["note"]:
            yield f"               {found['note']}"
        if found["ran"]:
            yield from _quality_lines(found["verdict"], found["sample"])


def _quality_lines(verdict: dict[str, Any], sample: dict[str, Any] | None) -> Iterator[str]:
    yield f"  quality      {verdict['grade']}: {verdict['meaning']}"
    for number, advice in enumerate(verdict["advice"]):
        yield f"  {'or' if number else 'to improve':<13}{advice}"
    if sample:  # `repr` escapes line breaks, and any control character that a model could send to the terminal
        yield f"  sample       {sample['prompt']!r} -> {sample['reply']!r}{'' if sample['finished'] else ' ...'}"
