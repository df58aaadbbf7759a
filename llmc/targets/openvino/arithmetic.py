"""What each precision means to OpenVINO's plugins, whose defaults would quantize activations and use bfloat16."""

from __future__ import annotations

import math

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program
from llmc.compiler.weights import QuantizedWeight
from llmc.inputs.precision import Precision
from llmc.targets.openvino.rules import RULES

# Added to the score of a hidden key. The first leaves room for the score itself inside float16's range.
MASKED_IN_FLOAT16, MASKED_IN_FLOAT32 = -30_000.0, -1e30

CAPABILITIES = Capabilities(
    ops=frozenset({"input", *RULES}),
    groups={4: (64, 128, 32, 256, 16, None), 8: (None, 128, 64, 32, 256, 16)},
    normal_float_groups=(64, 128, 32, 256, 16, None),
)


def runtime_options(precision: Precision, program: Program) -> dict[str, str]:
    """The properties that a graph carries in its own file, for applications that set none."""
    return {
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(_activation_block(program) if precision.activation_bits == 8 else 0),
        "KV_CACHE_PRECISION": "f32" if precision == Precision.FP32 else "f16",
    }


def device_properties(precision: Precision, program: Program) -> dict[str, dict[str, str]]:
    """The properties that llmc's engine compiles with."""
    cache = {"KV_CACHE_PRECISION": "f16" if precision.activation_bits == 8 else "f32"}
    return {
        "cpu": {"INFERENCE_PRECISION_HINT": "f32", **runtime_options(precision, program), **cache},
        "gpu": {"INFERENCE_PRECISION_HINT": "f32" if precision == Precision.FP32 else "f16"},
    }


def computes(precision: Precision, weight_format: str = "int4") -> str:
    if precision == Precision.FP32:
        return "float32"
    weights = f"int{precision.weight_bits}" if precision.quantized else "float16"
    weights = weights.replace("int4", weight_format)
    if precision.activation_bits != 8:
        return f"{weights} weights; float32 arithmetic on a CPU, and float16 on a GPU or NPU"
    return (
        f"{weights} weights; on a CPU with VNNI, matrix products take int8, scaled on the fly per block; "
        "the rest is float32 with a cache of 16 bits or more, and an NPU computes all in float16"
    )


def _activation_block(program: Program) -> int:
    """Activations that share a scale. The CPU plugin silently stays in floats where it does not divide a group."""
    weights = (node.weight for node in program.find("linear"))
    return math.gcd(64, *(weight.grid.group_size or 0 for weight in weights if isinstance(weight, QuantizedWeight)))
