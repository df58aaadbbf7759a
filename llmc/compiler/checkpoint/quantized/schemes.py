"""Finds a checkpoint's quantization scheme in its config, and applies it to the list of tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from llmc.compiler.checkpoint.quantized import gptq, small_floats
from llmc.compiler.checkpoint.quantized.bitsandbytes import bitsandbytes
from llmc.compiler.checkpoint.quantized.compressed_tensors import compressed_tensors
from llmc.compiler.checkpoint.quantized.packed import NotDownloaded, Scheme, refusal
from llmc.compiler.checkpoint.stored_tensor import StoredTensor
from llmc.errors import InputError

_KEYS = ("quantization_config", "compression_config", "quantization")
_METHODS: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "gptq": gptq.gptq,
    "awq": gptq.awq,
    "auto-round": gptq.auto_round,
    "compressed-tensors": compressed_tensors,
    "fp8": small_floats.fp8,
    "fbgemm_fp8": small_floats.fp8,
    "modelopt": small_floats.modelopt,
    "mxfp4": small_floats.mxfp4,
    "bitsandbytes": bitsandbytes,
}
_ACTIVATION_SCALE = re.compile(r"(?:^|[._])(?:input|output|activation|[qkv])_(?:global_)?(?:scale|zero_point)(?:_ub)?$")


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """Returns None for a float model, and refuses by name any scheme or variant that llmc does not know."""
    for part in (config, config.get("text_config")):
        for key in _KEYS:
            if isinstance(part, dict) and isinstance(settings := part.get(key), dict) and settings:
                method = settings.get("quant_method")
                if method is None:
                    raise refusal(f"weights whose {key} in config.json has no quant_method, as MLX's do")
                if str(method).lower() not in _METHODS:
                    raise refusal(f"weights that are quantized with {method!s:.60}")
                return _METHODS[str(method).lower()](settings)
    return None


def is_activation_scale(name: str) -> bool:
    return bool(_ACTIVATION_SCALE.search(name))


def unpacked(scheme: Scheme | None, tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
    """Returns the tensors with each matrix's parts joined into one, or none if that must wait for the download."""
    if scheme is None:
        if name := next((name for name in tensors if name.endswith((".qweight", ".weight_packed"))), None):
            raise InputError(
                f"Tensor {name} is quantized, and config.json does not say how. Put the quantizer's settings, such as "
                "those of quantize_config.json, under quantization_config there, with their quant_method."
            )
        return tensors
    try:
        packed = {found.name: found for item in tensors.values() if (found := scheme.assemble(item, tensors))}
    except NotDownloaded:
        return {}
    used = {part.name for tensor in packed.values() for part in tensor.parts.values()}
    others = {name: tensor for name, tensor in tensors.items() if name not in used}
    modules = {name.removesuffix(".weight") for name in packed if name.endswith(".weight")}
    for name in others:
        module, _, last = name.rpartition(".")
        beside = module in modules or module in packed
        if beside and last != "bias" and not is_activation_scale(name):
            raise refusal(f"a variant of {scheme.name} that has the tensor {name}")
    return others | packed
