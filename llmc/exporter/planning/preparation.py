"""Everything that an export does before it reads a weight. It produces a plan, or an error."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llmc.compiler.adapters import attach_adapters
from llmc.compiler.calibration import Calibration
from llmc.compiler.calibration.costs import activation_bytes
from llmc.compiler.capabilities import common
from llmc.compiler.checkpoint import Checkpoint, open_checkpoint
from llmc.compiler.heap import release_memory
from llmc.compiler.pipeline import Context
from llmc.compiler.trace import SourceNetwork, Trace, trace
from llmc.compiler.work_cache import WorkCache
from llmc.errors import InputError
from llmc.exporter import calibration_set
from llmc.exporter.adapters import AdapterFolders, Adapters, open_adapters
from llmc.exporter.compilation import Compilation, compile_program, custom_passes
from llmc.exporter.custom_passes import CustomPasses
from llmc.exporter.destination import sweep_drafts
from llmc.exporter.jobs import check_cluster
from llmc.exporter.monitor import Monitor
from llmc.exporter.output_folder import UNLISTED_FILES, bundle_files, check_nothing_is_lost, check_output
from llmc.exporter.planning import quantized_source, sizing
from llmc.exporter.planning.duration import plan_seconds
from llmc.exporter.planning.export_memory import plan_memory
from llmc.exporter.planning.idle_options import warn_of_idle_options
from llmc.exporter.planning.plan import Plan, TargetPlan
from llmc.exporter.targets import open_targets
from llmc.exporter.text_files import write_text_files
from llmc.inputs.calibration_sources import calibration_paths
from llmc.inputs.options import ExportOptions
from llmc.inputs.target_options import Catalog
from llmc.runtime.text import Tokenizer
from llmc.shapes import largest_cache
from llmc.targets.base import Target

log = logging.getLogger("llmc")


@dataclass(frozen=True)
class Model:
    source: SourceNetwork
    trace: Trace
    adapters: Adapters

    @property
    def checkpoint(self) -> Checkpoint:
        return self.source.checkpoint


@dataclass(frozen=True)
class Preparation:
    plan: Plan
    options: ExportOptions  # with the defaults that depend on the checkpoint
    model: Model
    targets: list[Target]
    custom: CustomPasses
    context: Context
    adapter_folders: AdapterFolders


def trace_model(
    checkpoint: Checkpoint, options: ExportOptions, folders: AdapterFolders, file_digest: Callable[[Path], str]
) -> Model:
    source, adapters = folders.fit(SourceNetwork(checkpoint, file_digest, options.trust_remote_code), file_digest)
    positions = largest_cache(options.shapes)
    traced = trace(source, positions, options.calibration_window or calibration_set.DEFAULT_WINDOW)
    return Model(source, replace(traced, program=attach_adapters(traced.program, adapters.named)), adapters)


def prepare(
    options: ExportOptions, cache: WorkCache, monitor: Monitor, text_folder: Path, file_digest: Callable[[Path], str]
) -> Preparation:
    """Checks the options (cheapest first), traces and plans. It writes the tokenizer files to `text_folder`."""
    if options.output is not None and not options.dry_run:
        _check_output(options.output, options, cache)
    cache.inputs.add(*_named_inputs(options))
    targets = open_targets(options)
    cache.inputs.add(*(path for target in targets for path in target.input_files()))
    folders = open_adapters(options, targets, cache.inputs)
    custom = custom_passes(options, targets)
    cache.inputs.include(custom.inputs)
    calibration_set.check_calibration_options(options)
    if options.group_size and not options.precision.quantized and not options.overrides:
        raise InputError(f"Precision {options.precision} has no groups. Remove the group size, or use -p A16W4.")
    check_cluster(options)
    checkpoint = open_checkpoint(
        options.model,
        options.revision,
        trust_remote_code=options.trust_remote_code,
        require_weights=not options.dry_run,
    )
    cache.inputs.include(checkpoint.inputs)
    quantized_source.check_options(options, checkpoint)
    output = options.output or Path(f"{checkpoint.name.rpartition('/')[2]}-llmc")
    if not options.dry_run:
        _check_output(output, options, cache)

    with monitor.task("Tracing"):
        model = trace_model(checkpoint, options, folders, file_digest)
        write_text_files(checkpoint.folder, checkpoint.config, text_folder, options.trust_remote_code)
    for adapter in model.adapters:
        adapter.check_base_name(checkpoint)
    model.adapters.warn_of_templates(text_folder)
    options = quantized_source.settled_options(options, checkpoint, model.trace.program.graph)
    for target in targets:
        target.read_text_files(text_folder)
    trained, positions = model.source.trained_positions, largest_cache(options.shapes)
    if trained and positions > trained:
        log.warning("The model was trained on %d positions. Expect poor replies beyond them.", trained)

    with monitor.task("Planning"):
        context = Context(common([target.capabilities() for target in targets]), cache, monitor)
        findings: dict[str, Any] = {}

        def rehearse(spare_bytes: int) -> Compilation:
            findings.clear()
            planning = replace(context, planning=True, findings=findings)
            return compile_program(model.trace.program, options, targets, custom, planning, spare_bytes)

        spare_bytes, compiled = sizing.spend_max_size(options, rehearse(0), text_folder, rehearse)
        graph = compiled.quantized.graph
        default_tokens = calibration_set.default_tokens(graph, options.refine)

        def sequences() -> list[list[int]]:
            longest = min(model.trace.positions, trained or model.trace.positions)
            return calibration_set.calibration_sequences(options, text_folder, longest, graph)

        certain = options.calibrates_weights or bool(spare_bytes) or context.capabilities.static_activations
        if certain and options.calibration == "none" and context.capabilities.static_activations:
            raise InputError("A chosen target needs calibration text for its integer activations. Remove -d none.")
        if custom.calibrated_by and options.calibration == "none":
            raise InputError(f"Pass {custom.calibrated_by[0]} needs calibration text. Remove -d none.")
        scales_cache = any(target.cache_passes() for target in targets)
        if scales_cache and options.calibration == "none":
            raise InputError("An int8 KV cache needs calibration text for its scales. Remove -d none, or use fp16.")
        certain = certain or scales_cache or bool(custom.calibrated_by) or context.capabilities.half_activations
        loaded, tokens = [], 0
        if certain and options.calibration != "none":
            # A dry run from a config alone has no tokenizer, so it plans for the full number of tokens.
            loaded = sequences() if Tokenizer.exists(text_folder) or not options.dry_run else []
            tokens = sum(map(len, loaded)) or options.calibration_tokens or default_tokens
        release_memory()
        might_calibrate = tokens or certain or (bool(options.passes) and options.calibration != "none")
        expected = tokens or (default_tokens if might_calibrate else 0)
        memory = plan_memory(compiled, options, monitor.peak, expected, bool(spare_bytes) or options.refine)
        seconds = plan_seconds(compiled, options, tokens, bool(spare_bytes), memory.workers)

    def load_calibration() -> Calibration:
        loaded[:] = loaded or sequences()
        return Calibration(loaded, cache, monitor, options.calibration_device, memory.spill)

    context.load_calibration = None if options.calibration == "none" else load_calibration
    vendor_jobs = [job for item in compiled.lowered for job in item.build.jobs if job.isolated]
    cache_bytes = 2 * sum(job.size for job in vendor_jobs) + 2 * activation_bytes(graph, tokens)
    planned = [TargetPlan.of(item, text_folder) for item in compiled.lowered]
    plan = Plan(
        model=checkpoint.name,
        layers=len(graph.layers),
        parameters=model.trace.parameters,
        precision=str(options.precision),
        method=options.resolved_method,
        shapes=[str(shape) for shape in options.shapes],
        calibration_tokens=tokens,
        output=output,
        targets=planned,
        bundle_bytes=sizing.common_bytes(compiled, text_folder) + sum(target.size for target in planned),
        cache_bytes=cache_bytes + (compiled.quantized.weight_bytes if options.resolved_method != "rtn" else 0),
        download_bytes=checkpoint.download_bytes,
        memory=memory,
        max_memory=options.max_memory,
        spare_bytes=spare_bytes,
        phase_seconds={"tracing": round(monitor.seconds, 1), **seconds},
        quantized_source=quantized_source.describe(options, checkpoint, findings),
    )
    for warning in (warning for target in planned for warning in target.warnings):
        log.warning("%s", warning)
    plan.check_budget()
    if not options.dry_run:
        check_nothing_is_lost(output, _new_files(compiled, text_folder, output), cache.inputs.paths)
    warn_of_idle_options(options, compiled, findings, bool(might_calibrate))
    return Preparation(plan, options, model, targets, custom, context, folders)


def _check_output(output: Path, options: ExportOptions, cache: WorkCache) -> None:
    sweep_drafts(output)
    check_output(output, options.force, filter(None, (cache.root, options.dump_ir)))


def _named_inputs(options: ExportOptions) -> list[Path]:
    """Returns the files that the options name, other than those of the model and the passes."""
    paths = [] if options.calibration == "none" else calibration_paths(options.calibration)
    declared = [option.file(options) for option in Catalog(options.targets).options.values()]
    return [path for path in (*paths, options.preformatter, *declared) if path]


def _new_files(compiled: Compilation, text_folder: Path, output: Path) -> list[str]:
    """Returns the paths that the new bundle will occupy, as far as the plan knows them."""
    text = [path.relative_to(text_folder).as_posix() for path in text_folder.rglob("*") if path.is_file()]
    made = [item.target.path(file) for item in compiled.lowered for job in item.build.jobs for file in job.makes]
    # `Target.finish` may add any file, so a target that the old bundle lacks takes its whole folder.
    folders = {item.target.name for item in compiled.lowered} - {Path(name).parts[0] for name in bundle_files(output)}
    return [*UNLISTED_FILES, *text, *made, *sorted(folders)]
