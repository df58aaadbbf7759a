"""Sets OpenVINO's plugins to each precision. By default they would quantize activations and use bfloat16."""

from __future__ import annotations

import math

from llmc.compiler.capabilities import Capabilities
from llmc.compiler.ir import Program
from llmc.compiler.structure import matrix_nodes
from llmc.compiler.weights import QuantizedWeight
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.targets.interface import ATTENTION_FEATURES, CACHE_TYPES, StateLayout
from llmc.targets.openvino.rules import RULES

# Added to the score of a masked key. The first leaves room for the score itself inside float16's range.
MASKED_IN_FLOAT16, MASKED_IN_FLOAT32 = -30_000.0, -1e30

_CACHE_PROPERTY = {"fp32": "f32", "fp16": "f16", "int8": "u8"}

CAPABILITIES = Capabilities(
    ops=frozenset({"input", *RULES}),
    groups={4: (64, 128, 32, 256, 16, None), 8: (None, 128, 64, 32, 256, 16)},
    normal_float_groups=(64, 128, 32, 256, 16, None),
    features=ATTENTION_FEATURES | {"channel_decay", "adapters"},
    zero_points=True,
)


def runtime_options(options: ExportOptions, program: Program) -> dict[str, str]:
    """Returns the properties that a graph carries in its own file, for applications that set none."""
    precision = options.precision
    usual = "fp32" if precision == Precision.FP32 else "fp16"
    return {
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(_activation_block(program) if precision.activation_bits == 8 else 0),
        "KV_CACHE_PRECISION": _CACHE_PROPERTY[options.cache_precision or usual],
    }


def variable_precision(options: ExportOptions) -> str:
    """Returns the precision of the stateful model's KV cache in llmc's engine."""
    return options.cache_precision or ("fp16" if options.precision.activation_bits == 8 else "fp32")


def variable_layout(options: ExportOptions) -> StateLayout:
    """Returns how the stateful model holds its KV cache. The plugin computes an int8 cache's scales at run time."""
    dtype = CACHE_TYPES[variable_precision(options)]
    return StateLayout(dtype, in_place=True, grid=lambda _source: (1.0, 0))


def device_properties(options: ExportOptions, program: Program) -> dict[str, dict[str, str]]:
    """Returns the properties that llmc's engine compiles with."""
    precision, cache = options.precision, {"KV_CACHE_PRECISION": _CACHE_PROPERTY[variable_precision(options)]}
    if options.cache_precision == "int8":
        # Scales by channel would round a block's earlier keys again at every step, so rewinding could not be exact.
        cache["KEY_CACHE_QUANT_MODE"] = "BY_TOKEN"
    return {
        "cpu": {"INFERENCE_PRECISION_HINT": "f32", **runtime_options(options, program), **cache},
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
        "the rest is float32 and an NPU computes all in float16"
    )


def _activation_block(program: Program) -> int:
    """Returns how many activations share a scale. Unless that divides the group size, the CPU plugin uses floats."""
    weights = (node.weight for node in matrix_nodes(program))
    return math.gcd(64, *(weight.grid.group_size or 0 for weight in weights if isinstance(weight, QuantizedWeight)))
