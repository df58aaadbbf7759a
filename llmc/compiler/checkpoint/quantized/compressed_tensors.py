"""The formats of compressed-tensors, which llm-compressor writes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.checkpoint.quantized import small_floats
from llmc.compiler.checkpoint.quantized.packed import (
    FLOATS,
    IntegerTensor,
    PackedTensor,
    Parts,
    Scheme,
    group_size_of,
    refusal,
    setting,
    signed_fields,
)
from llmc.compiler.checkpoint.stored_tensor import StoredTensor

_NAME = "compressed-tensors"
_KINDS = ("pack", "int", "naive", "float", "nvfp4-pack", "mxfp4-pack", "mxfp8")
_FORMATS = ("mixed-precision", *(f"{kind}-quantized" for kind in _KINDS))
_Settings = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class RowMajorTensor(IntegerTensor):
    """Integers in int32 words along each row, or one in each int8. Zero points in words are packed down the rows."""

    def integers(self, start: int, stop: int) -> Tensor:
        codes = self.parts["codes"].read(start, stop)
        if codes.dtype == torch.int32:
            return signed_fields(codes, self.bits)[:, : self.shape[1]]
        if self.bits == 4 and (codes.min() < -8 or codes.max() > 7):
            raise self.contradiction(f"{self.name} holds integers that do not fit in 4 bits")
        return codes

    def zero_points(self, start: int, stop: int) -> Tensor:
        stored, per_word = self.parts["zero_points"], 32 // self.bits
        if stored.dtype != torch.int32:
            return stored.read(start, stop)
        words = stored.read(start // per_word, -(-stop // per_word))
        return signed_fields(words.T, self.bits).T[start % per_word :][: stop - start]


def compressed_tensors(settings: _Settings) -> Scheme:
    setting(settings, "quantization_status", ["compressed", "frozen"], "compressed", _NAME)
    setting(settings, "format", _FORMATS, None, _NAME)
    setting(_table(settings, "sparsity_config"), "format", ["dense"], "dense", f"sparse {_NAME}")
    _refuse_online_transforms(_table(_table(settings, "transform_config"), "config_groups"))
    groups = [group for group in _table(settings, "config_groups").values() if isinstance(group, dict)]
    kinds = [kind for group in groups if (kind := _table(group, "weights"))]
    if not kinds:
        raise refusal(f"a {_NAME} config that describes no weights in config_groups")
    for group in groups:
        setting(group, "format", _FORMATS, _FORMATS[0], _NAME)
    names = dict.fromkeys(_checked_name(kind) for kind in kinds)
    has_integers = any(name.startswith("int") for name in names)
    rounds = any(group.get("input_activations") or group.get("output_activations") for group in groups)
    rounds = rounds or bool(settings.get("kv_cache_scheme"))
    return Scheme(f"{_NAME} {' and '.join(names)}", has_integers, partial(_assemble, kinds), rounds)


def _table(settings: _Settings, key: str) -> _Settings:
    if not isinstance(table := settings.get(key) or {}, dict):
        raise refusal(f"{_NAME} weights with {key} {table!r:.60}")
    return table


def _checked_name(kind: _Settings) -> str:
    is_integer = setting(kind, "type", ["int", "float"], "int", _NAME) == "int"
    bits = setting(kind, "num_bits", [4, 8], 8, _NAME)
    strategies = ["channel", "group"] if is_integer else ["tensor", "channel", "group", "block", "tensor_group"]
    strategy = setting(kind, "strategy", strategies, None, f"{_NAME} {'integer' if is_integer else 'float'}")
    if is_integer or bits == 8:
        return f"int{bits}" if is_integer else "FP8"
    return "NVFP4" if strategy == "tensor_group" else "MXFP4"


def _refuse_online_transforms(transforms: _Settings) -> None:
    """A transform of the weights is already in their values. One of the activations would have to run in the model."""
    for name in transforms:
        for step in _table(transforms, name).get("apply") or ():
            known = ["weight_input", "weight_output"]
            setting(step if isinstance(step, dict) else {}, "location", known, None, f"{_NAME} transformed")


def _assemble(
    kinds: Sequence[_Settings], tensor: StoredTensor, tensors: Mapping[str, StoredTensor]
) -> PackedTensor | None:
    suffix = "_packed" if tensor.name.endswith(".weight_packed") else ""
    parts = Parts(tensors, tensor.name.removesuffix(suffix))
    if not suffix and (len(tensor.shape) < 2 or tensor.name.endswith("_scale") or "_scale" not in parts):
        return None
    if tensor.dtype in small_floats.FLOAT8:
        blocks = [block for kind in kinds for block in small_floats.declared_block(kind.get("block_structure"))]
        blocks += [block for kind in kinds for block in small_floats.declared_block([1, kind.get("group_size")])]
        return small_floats.assemble_float8(parts, "_scale", blocks)
    if tensor.dtype == torch.uint8:
        outer = {"divisor": "_global_scale"} if "_global_scale" in parts else {}
        return small_floats.assemble_float4(parts, suffix, outer)
    return _integers(parts, suffix, [kind for kind in kinds if kind.get("type", "int") == "int"])


def _integers(parts: Parts, suffix: str, kinds: Sequence[_Settings]) -> RowMajorTensor:
    codes = parts.take(suffix, [torch.int32 if suffix else torch.int8], None, None)
    rows, stored_columns = codes.shape
    scales, sizes = parts.take("_scale", FLOATS, rows, None), parts.optional("_shape", [torch.int64, torch.int32], 2)
    widths = {kind.get("num_bits", 8) for kind in kinds}
    if not widths:
        raise parts.misfit(codes)
    if len(widths) > 1 and suffix:  # only the matrix's true width tells which of them it has
        columns = int(parts.read(parts.take("_shape", [torch.int64, torch.int32], 2))[1])
        widths = {4 if columns > 4 * stored_columns else 8}
    bits = max(widths)
    columns = stored_columns * (32 // bits if suffix else 1)
    kinds = [kind for kind in kinds if kind.get("num_bits", 8) == bits]
    if (size := group_size_of(columns, scales.shape[1], [kind.get("group_size") for kind in kinds])) == 0:
        raise parts.misfit(scales)
    symmetries, zeros = {bool(kind.get("symmetric", True)) for kind in kinds}, None
    if "_zero_point" in parts or symmetries == {False}:
        zeros = parts.take("_zero_point", [torch.int8, torch.int32], None, scales.shape[1])
        if zeros.shape[0] != (rows if zeros.dtype == torch.int8 else -(-rows * bits // 32)):
            raise parts.misfit(zeros)
    groups = parts.optional("_g_idx", [torch.int32, torch.int64], columns)
    found = {"codes": codes, "scales": scales, "zero_points": zeros, "groups": groups, "shape": sizes}
    symmetric, reordered = zeros is None or symmetries == {True}, groups is not None and size is not None
    return RowMajorTensor.of(
        parts.stem, (rows, columns), found, bits=bits, group_size=size, symmetric=symmetric, reordered=reordered
    )
