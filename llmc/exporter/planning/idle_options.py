"""Warns of options that were given, and that turn out to change nothing for this model and these targets."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from llmc.compiler.weights import QuantizedWeight
from llmc.exporter.compilation import Compilation, weight_formats
from llmc.inputs.options import ExportOptions
from llmc.inputs.target_options import Catalog
from llmc.passes.quantize.formats import layer_matrices, matrix_users

log = logging.getLogger("llmc")

_CALIBRATION_OPTIONS = ("calibration", "calibration_tokens", "calibration_window", "calibration_device", "preformatter")


def warn_of_idle_options(
    options: ExportOptions, planned: Compilation, findings: Mapping[str, Any], might_calibrate: bool
) -> None:
    idle = [*_of_weights(options, planned), *_of_targets(options, planned)]
    rotation = findings.get("rotation")
    if options.rotate and rotation and not rotation["residual"] and "online" not in rotation:
        reason = "the residual stream can be rotated only where nothing but RMSNorm, sums and float matrices touch it"
        if rotation["value_heads"]:
            log.warning("--rotate changes only the attention values of this model: %s.", reason)
        else:
            idle.append(("--rotate", reason))
    if not might_calibrate and options.calibration != "none":
        given = [f"--{name.replace('_', '-')}" for name in _CALIBRATION_OPTIONS if _is_changed(options, name)]
        remedy = "add --requantize" if "kept_integers" in findings else "use --method gptq"
        idle += [(flag, f"this export calibrates nothing. For quantized weights, {remedy}") for flag in given]
    for option, reason in idle:
        log.warning("%s changes nothing: %s.", option, reason)


def _is_changed(options: ExportOptions, name: str) -> bool:
    return bool(getattr(options, name) != ExportOptions.model_fields[name].default)


def _of_weights(options: ExportOptions, planned: Compilation) -> Iterator[tuple[str, str]]:
    formats, users = weight_formats(options), matrix_users(planned.unquantized.graph)
    left = {weight: nodes for weight, nodes in users.items() if not isinstance(weight, QuantizedWeight)}
    in_layers = layer_matrices(planned.unquantized.graph)
    applied = [(formats.rule_for(nodes), weight in in_layers) for weight, nodes in left.items()]
    for rule in formats.rules:
        if all(rule is not winner for winner, _ in applied):
            yield f"Override {rule.pattern!r}", "a later override, a pass or the checkpoint decides all that it matches"
    takes_group_size = (
        not rule.group_size and rule.bits == formats.bits if rule else is_usual for rule, is_usual in applied
    )
    if options.group_size and not (options.precision.quantized and any(takes_group_size)):
        yield "--group-size", "it applies only to matrices at the precision's own integer width, and no matrix uses it"
    if options.method == "gptq" and in_layers.isdisjoint(left):
        yield "--method gptq", "a pass or the checkpoint has already quantized every matrix in the layers"


def _of_targets(options: ExportOptions, planned: Compilation) -> Iterator[tuple[str, str]]:
    if options.chunks not in ("auto", 1) and not any(item.program.with_role("chunk") for item in planned.lowered):
        yield "--chunks", "the chosen targets keep the model as one graph"
    catalog = Catalog(options.targets)
    for option in catalog.options.values():
        if option.of(options) != option.default and set(owners := catalog.owners(option)).isdisjoint(options.targets):
            flag = option.off_flag if option.of(options) is False else option.flag
            yield flag, f"it applies only to -t {' or -t '.join(owners)}"
    isolated = any(job.isolated for item in planned.lowered for job in item.build.jobs)
    if _is_changed(options, "job_timeout") and not isolated:
        yield "--job-timeout", "it limits vendors' compilers, and this export runs none"
