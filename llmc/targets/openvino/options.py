"""The option and the quantization method that the OpenVINO targets add. This module imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llmc.errors import InputError
from llmc.inputs.precision import Precision
from llmc.inputs.target_options import Method, Option

if TYPE_CHECKING:
    from llmc.compiler.ir import Graph
    from llmc.compiler.pipeline import Pass
    from llmc.inputs.options import ExportOptions
    from llmc.passes.quantize import Formats


def _check_nf4(options: ExportOptions) -> None:
    if options.method != NNCF.name or options.precision != Precision.A16W4:
        raise InputError("NF4 weights come from NNCF, and take 16-bit activations. Add --method nncf -p A16W4.")
    if options.socs and (options.group_size != "channel" or "npu3720" in options.socs):
        raise InputError("Intel's NPUs take NF4 only with --group-size channel, from npu4000 on. Use int4 or those.")


def _nncf_pass(options: ExportOptions, formats: Formats) -> Pass:
    from llmc.targets.openvino.compression import NncfQuantize

    return NncfQuantize(formats, normal_float=WEIGHT_FORMAT.of(options) == "nf4")


def _nncf_memory(graph: Graph) -> int:
    from llmc.targets.openvino.compression import nncf_bytes

    return nncf_bytes(graph)


NNCF = Method("nncf", _nncf_pass, memory=_nncf_memory, vendor="OpenVINO")
WEIGHT_FORMAT = Option(
    "weight_format",
    "int4, or nf4 with --method nncf. [default: int4]",
    default="int4",
    choices=("int4", "nf4"),
    metavar="NAME",
    check=_check_nf4,
)
OPTIONS, METHODS = (WEIGHT_FORMAT,), (NNCF,)
