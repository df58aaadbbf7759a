"""From a checkpoint to each target's stages. Planning and the real export both take this path."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llmc.compiler.ir import Program
from llmc.compiler.pipeline import Context, IrDump, Pass, run_passes
from llmc.exporter.custom_passes import CustomPasses
from llmc.exporter.targets import check_support
from llmc.inputs.options import ExportOptions
from llmc.passes.fuse import Fuse
from llmc.passes.quantize import Formats, Quantize, WeightRule
from llmc.targets.base import Build, Target


@dataclass(frozen=True)
class Lowered:
    target: Target
    program: Program
    build: Build


@dataclass(frozen=True)
class Compilation:
    float_program: Program  # just before quantization
    quantized: Program
    lowered: list[Lowered]


def shared_passes(options: ExportOptions) -> list[Pass]:
    rules = tuple(WeightRule(pattern, item.bits, item.group_size) for pattern, item in options.overrides.items())
    formats = Formats(options.precision.weight_bits, options.group_size, rules)
    return [Fuse(), Quantize(formats)]


def compile_program(
    program: Program, options: ExportOptions, targets: Sequence[Target], custom: CustomPasses, context: Context
) -> Compilation:
    dump = IrDump(options.dump_ir if options.dry_run or not context.planning else None)
    dump.write("trace", program)
    passes = custom.into_shared(shared_passes(options))
    split = next(number for number, step in enumerate(passes) if step.name == "quantize")
    float_program = run_passes(program, passes[:split], context, dump)
    quantized = run_passes(float_program, passes[split:], context, dump)
    check_support(quantized, targets)
    lowered = []
    for target in targets:
        own = replace(context, capabilities=target.capabilities())
        staged = run_passes(quantized, custom.into_target(target.passes()), own, dump.for_target(target.name))
        lowered.append(Lowered(target, staged, target.build(staged)))
    return Compilation(float_program, quantized, lowered)
