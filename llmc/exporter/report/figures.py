"""`report.json`: what an export measured. Nothing reads it to run a model, and the manifest does not hash it."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from llmc.bundle.folder import REPORT_NAME
from llmc.compiler.ir import Node
from llmc.compiler.structure import matrix_nodes
from llmc.exporter.compilation import Compilation
from llmc.exporter.monitor import Monitor
from llmc.exporter.planning.plan import Plan, stage_plans
from llmc.exporter.planning.sizing import folder_bytes
from llmc.exporter.report.page import render_report


def make_report(
    plan: Plan,
    compiled: Compilation,
    folder: Path,
    monitor: Monitor,
    findings: dict[str, Any],
    verification: dict[str, Any] | None,
) -> dict[str, Any]:
    findings = dict(findings)
    errors = findings.pop("layer_errors", {})
    targets = [
        {
            "name": item.target.name,
            "computes": item.build.entry.computes,
            "size": folder_bytes(folder / item.target.name),
            "state_bytes": planned.state_bytes,
            "run_memory": planned.run_memory,
            "job_seconds": monitor.job_seconds[item.target.name],
            "stages": [asdict(stage) for stage in stage_plans(item)],
        }
        for item, planned in zip(compiled.lowered, plan.targets, strict=True)
    ]
    return {
        "model": plan.model,
        "precision": plan.precision,
        "method": plan.method,
        "shapes": plan.shapes,
        "calibration_tokens": plan.calibration_tokens,
        "seconds": round(monitor.seconds, 2),
        "peak_memory": monitor.peak,
        "predicted_peak_memory": plan.peak_memory,
        "predicted_seconds": plan.seconds,
        "max_memory": plan.max_memory,
        "targets": targets,
        # `error` is the relative error of the hidden state after the layer. Only calibration measures it.
        "layers": [{**row, "error": errors.get(row["layer"])} for row in _layers(compiled)],
        "stages": monitor.stages,
        "memory": monitor.samples,
        "findings": findings,
        "verification": verification,
    }


def write_report(folder: Path, report: dict[str, Any]) -> None:
    (folder / REPORT_NAME).write_text(json.dumps(report, separators=(",", ":")) + "\n", encoding="utf-8")
    (folder / "report.html").write_text(render_report(report), encoding="utf-8", errors="replace")


def _layers(compiled: Compilation) -> list[dict[str, Any]]:
    by_layer: dict[int, list[Node]] = defaultdict(list)
    for node in matrix_nodes(compiled.quantized):
        if node.layer is not None:
            by_layer[node.layer].append(node)
    return [
        {
            "layer": layer,
            "bits": round(8 * sum(node.weight.nbytes for node in nodes) / sum(node.weight.size for node in nodes), 2),
            "formats": {node.module.partition(f".{layer}.")[2]: node.weight.storage for node in nodes},
        }
        for layer, nodes in by_layer.items()
    ]
