"""What each precision means to OpenVINO's plugins, whose defaults would quantize activations and use bfloat16."""

from __future__ import annotations

from llmc.compiler.capabilities import Capabilities
from llmc.inputs.precision import Precision
from llmc.targets.openvino.lowering import RULES

# Added to the score of a hidden key. The first leaves room for the score itself inside float16's range.
MASKED_IN_FLOAT16, MASKED_IN_FLOAT32 = -30_000.0, -1e30

CAPABILITIES = Capabilities(
    ops=frozenset({"input", *RULES}), groups={4: (64, 128, 32, 256, 16, None), 8: (None, 128, 64, 32, 256, 16)}
)


def runtime_options(precision: Precision) -> dict[str, str]:
    """The properties that a graph can carry in its own file."""
    return {
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32" if precision.activation_bits == 8 else "0",
        "KV_CACHE_PRECISION": "f32" if precision == Precision.FP32 else "f16",
    }


def device_properties(precision: Precision) -> dict[str, dict[str, str]]:
    """The properties that the engine compiles with, by device."""
    return {
        "cpu": {"INFERENCE_PRECISION_HINT": "f32", **runtime_options(precision)},
        "gpu": {"INFERENCE_PRECISION_HINT": "f32" if precision == Precision.FP32 else "f16"},
    }


def computes(precision: Precision) -> str:
    if precision == Precision.FP32:
        return "float32"
    weights = f"int{precision.weight_bits}" if precision.quantized else "float16"
    products = "int8 products, scaled on the fly per block, and " if precision.activation_bits == 8 else ""
    return f"{weights} weights; on a CPU, {products}float32 arithmetic with a float16 cache; float16 on a GPU or NPU"
