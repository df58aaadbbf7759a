"""Compiles the traced program into each target's stages. The plan and the real export share this code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmc.compiler.ir import Program
from llmc.compiler.ir_dump import IrDump
from llmc.compiler.pipeline import Context, Pass, run_passes
from llmc.compiler.weights import QuantizedWeight
from llmc.exporter.adapters import check_adapters_survive
from llmc.exporter.custom_passes import CustomPasses
from llmc.exporter.planning.run_memory import run_memory
from llmc.exporter.targets import check_further_inputs, check_layer_kinds, check_support
from llmc.inputs.options import ExportOptions, PassSpec
from llmc.passes.fuse import Fuse
from llmc.passes.keep_integers import KeepIntegers, graph_has_integers
from llmc.passes.legalize import Legalize
from llmc.passes.quantize import Formats, Quantize, WeightRule
from llmc.passes.rotate import Rotate
from llmc.targets.base import Build, Target


@dataclass(frozen=True)
class Lowered:
    target: Target
    program: Program
    build: Build

    @property
    def size(self) -> int:
        return sum(job.size for job in self.build.jobs)


@dataclass(frozen=True)
class Compilation:
    traced: Program
    float_program: Program  # just before quantization
    unquantized: Program  # the input of `quantize`; a user's pass may already have quantized some matrices
    quantized: Program
    lowered: list[Lowered]


def weight_formats(options: ExportOptions) -> Formats:
    rules = tuple(WeightRule(pattern, item.bits, item.group_size) for pattern, item in options.overrides.items())
    return Formats(options.precision.weight_bits, options.group_size, rules)


def shared_passes(options: ExportOptions, spare_bytes: int = 0) -> list[Pass]:
    calibrated = options.resolved_method == "gptq"
    rotate = calibrated if options.rotate is None else options.rotate
    own = _target_quantizer(options)
    formats = weight_formats(options)
    quantize = own if isinstance(own, Quantize) else Quantize(formats, calibrated, spare_bytes, options.refine)
    return [Fuse(), *([Rotate(formats if options.refine else None)] if rotate else []), quantize]


def custom_passes(options: ExportOptions, targets: Sequence[Target]) -> CustomPasses:
    """Returns the user's passes, plus any target's quantizer that runs before `quantize` instead of replacing it."""
    own = _target_quantizer(options)
    added = [] if own is None or isinstance(own, Quantize) else [PassSpec(own, before="quantize")]
    return CustomPasses([*options.passes, *added], targets)


def _target_quantizer(options: ExportOptions) -> Pass | None:
    method = options.target_method
    return method.make(options, weight_formats(options)) if method else None


def compile_program(
    traced: Program,
    options: ExportOptions,
    targets: Sequence[Target],
    custom: CustomPasses,
    context: Context,
    spare_bytes: int = 0,
) -> Compilation:
    last_run = options.dry_run or not context.planning
    custom.forget_changes()
    dump = IrDump(options.dump_ir, writes=last_run)
    dump.write("trace", traced)
    passes = custom.into_shared(shared_passes(options, spare_bytes))
    split = next(number for number, step in enumerate(passes) if isinstance(step, Quantize))
    float_program = program = traced
    for step in passes[:split]:
        program = run_passes(program, [step], context, dump)
        # A user's quantizer is measured against the float program, as llmc's own is.
        if not any(isinstance(weight, QuantizedWeight) for weight in program.graph.weights):
            float_program = program
    if not options.requantize and graph_has_integers(program.graph):
        before, program = program, run_passes(program, [KeepIntegers()], context, dump)
        # Unless scales were rounded, nothing was lost, so the closing check holds this program to the strict limit.
        if float_program is before and not context.findings["kept_integers"]["rounded_scales"]:
            float_program = program
    if last_run:
        custom.warn_of_idle(context.planning)  # before calibration, which may take hours
    check_layer_kinds(program, targets)
    quantized = run_passes(program, passes[split:], context, dump)
    check_adapters_survive(traced, quantized)
    staged = [
        (target, run_target_passes(quantized, target, custom, context, dump.for_target(target.name)))
        for target in targets
    ]
    check_support(staged)
    for _, stages in staged:
        check_further_inputs(stages, options.verify)
    lowered = [_lowered(target, stages) for target, stages in staged]
    if last_run:
        custom.warn_of_idle(context.planning)
    return Compilation(traced, float_program, program, quantized, lowered)


def _lowered(target: Target, program: Program) -> Lowered:
    build = target.build(program)
    entry = replace(build.entry, socs=list(target.chosen_socs), run_memory=run_memory(target, program, build.entry))
    return Lowered(target, program, replace(build, entry=entry))


def run_target_passes(
    program: Program, target: Target, custom: CustomPasses, context: Context, dump: IrDump | None = None
) -> Program:
    """Returns the target's stages. `legalize` runs first, and again after each later pass, which may add any op."""
    context, legal = replace(context, capabilities=target.capabilities()), False
    for step in custom.into_target([Legalize(), *target.passes()]):
        program = run_passes(program, [step], context, dump)
        if legal and not all(map(context.capabilities.takes, program.find())):
            program = run_passes(program, [Legalize()], context)
        legal = legal or isinstance(step, Legalize)
    return program
