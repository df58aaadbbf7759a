"""What choosing one of Intel's NPUs changes in an export."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llmc.bundle.ports import Interface
from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program, Stage
from llmc.compiler.pipeline import Pass
from llmc.errors import UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.passes.half_safety import HalfSafety
from llmc.passes.staging import Chunk
from llmc.shapes import Shape
from llmc.targets.base import Checking, Job
from llmc.targets.openvino.npu.blobs import blob_job, blob_name, compiled_shapes
from llmc.targets.openvino.npu.compiler import Compiler

CHIPS = ("npu3720", "npu4000", "npu5010")

# The compiler would take these too, and compute them in float16 without a word.
_INSTEAD = {Precision.FP32: Precision.FP16, Precision.A8W4: Precision.A16W4, Precision.A8W8: Precision.A16W8}
_AUTO_LAYERS = 6  # keeps each compile short, so that jobs spread evenly and a failure loses little


class Npu:
    """Making one refuses an export that could not be compiled."""

    def __init__(self, options: ExportOptions, chips: Sequence[str]) -> None:
        self.chips = chips
        if nearest := _INSTEAD.get(options.precision):
            raise UnsupportedError(
                f"{chips[0]} keeps activations in float16, so it has no precision {options.precision}. "
                f"Use -p {nearest}, or leave out --soc."
            )
        if options.cache_precision == "fp32":
            raise UnsupportedError(
                f"{chips[0]} computes in float16, so it has no cache precision fp32. Use fp16 or int8."
            )
        try:
            self.compiler = Compiler.find(chips[0])
        except UnsupportedError as error:
            if not options.dry_run:
                raise
            logging.getLogger("llmc").warning("The export itself would be refused: %s", error)
            self.compiler = Compiler(None, "missing")

    def narrow(self, capabilities: Capabilities) -> Capabilities:
        """The compiler makes a product of every group, so small groups cost time, size and speed."""
        return replace(
            capabilities,
            groups={4: (128, 64, 32, 256, 512, 1024, None), 8: (None,)},
            most_scales=2**16,
            float_bits=(16,),
            short_groups=False,
            half_activations=True,
            normal_float_groups=() if "npu3720" in self.chips else (None,),
        )

    def passes(self, usual: Sequence[Pass]) -> list[Pass]:
        staging = (replace(step, auto_layers=_AUTO_LAYERS) if isinstance(step, Chunk) else step for step in usual)
        return [HalfSafety(), *staging]

    def blobs(self, stage: Stage, shape: Shape) -> dict[str, str]:
        return {chip: blob_name(stage, shape, chip) for chip in self.chips if shape in compiled_shapes(stage)}

    def jobs(self, program: Program, interfaces: Mapping[str, Interface]) -> list[Job]:
        stages = filter(compiled_shapes, program.stages)
        return [blob_job(stage, interfaces[stage.name], chip, self.compiler) for stage in stages for chip in self.chips]

    def checking(self, usual: Checking) -> Checking:
        note = (
            f"The blobs for {', '.join(self.chips)} were only compiled, not run. Their graphs were run in float32, "
            "by the CPU mode of OpenVINO's NPU plugin."
        )
        return replace(usual, device="npu-on-cpu", note=note)
