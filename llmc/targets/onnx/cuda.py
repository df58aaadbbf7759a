"""What `--soc cuda` changes in an ONNX export: the limits of ONNX Runtime's CUDA provider."""

from __future__ import annotations

from dataclasses import replace

from llmc.compiler.capabilities import Capabilities
from llmc.errors import UnsupportedError
from llmc.inputs.options import ExportOptions
from llmc.inputs.precision import Precision
from llmc.targets.base import Checking

CHIP = "cuda"
# The provider has lagged behind the CPU's in registering opset 21's Cast, Reshape, Squeeze and Transpose.
OPSET = 20
CHECKING = Checking(0.02, note="The float16 graphs for CUDA ran on ONNX Runtime's CPU provider, and not on a GPU.")

# The provider has no float32 attention, and its matrix products do not round activations to 8 bits.
_INSTEAD = {Precision.FP32: Precision.FP16, Precision.A8W4: Precision.A16W4, Precision.A8W8: Precision.A16W8}
_LARGEST_BLOCK = 128  # of its one-token MatMulNBits


def check_options(options: ExportOptions) -> None:
    if nearest := _INSTEAD.get(options.precision):
        raise UnsupportedError(
            f"--soc cuda keeps activations in float16, so it has no precision {options.precision}. "
            f"Use -p {nearest}, or leave out --soc."
        )
    if options.cache_precision not in (None, "fp16"):
        raise UnsupportedError(
            f"--soc cuda holds its KV cache in fp16, not {options.cache_precision}. Leave out --cache-precision."
        )


def narrow(capabilities: Capabilities) -> Capabilities:
    groups = {
        bits: tuple(size for size in sizes if size is None or size <= _LARGEST_BLOCK)
        for bits, sizes in capabilities.groups.items()
    }
    # ALiBi is a bias on attention's scores, which the provider's fast kernels do not take.
    features = capabilities.features - {"alibi"}
    # These are lowered in float32 only.
    ops = capabilities.ops - {"expert_linear", "expert_sum", "causal_conv", "linear_attention", "permute"}
    return replace(
        capabilities,
        ops=ops,
        groups=groups,
        float_bits=(16,),
        half_activations=True,
        features=features,
        zero_points=False,
    )


def computes(precision: Precision) -> str:
    weights = f"int{precision.weight_bits}" if precision.quantized else "float16"
    return f"{weights} weights; float16 arithmetic and KV cache, for CUDA; the embedding is looked up in float32"
