"""The layouts of GPTQ and AWQ, which AutoRound writes too: `qweight`, `qzeros` and `scales`, all transposed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.checkpoint.quantized.packed import (
    FLOATS,
    IntegerTensor,
    Parts,
    Scheme,
    group_size_of,
    refusal,
    setting,
    signed_fields,
    transposed,
)
from llmc.compiler.checkpoint.stored_tensor import StoredTensor

_WORDS = (torch.int32,)
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word that holds each of its eight rows
# What must be added to a stored zero point, by AutoRound's packing format. None is AWQ's layout.
_AUTO_ROUND_PACKINGS = {
    "auto_round": 0,
    "auto_round:auto_gptq": 1,
    "auto_round:gptqmodel": 0,
    "auto_round:auto_awq": None,
}


@dataclass(frozen=True, kw_only=True)
class GptqTensor(IntegerTensor):
    zero_offset: int  # the original format stores each zero point minus one

    def integers(self, start: int, stop: int) -> Tensor:
        return signed_fields(self.parts["codes"].read(start, stop), self.bits)

    def zero_points(self, start: int, stop: int) -> Tensor:
        per_word = 32 // self.bits
        words = self.parts["zero_points"].read(start // per_word, -(-stop // per_word))
        # One was subtracted from each field of the whole word, so a zero point of 0 has borrowed from its neighbour.
        words = words + self.zero_offset * (0x11111111 if self.bits == 4 else 0x01010101)
        return signed_fields(words.T, self.bits).T[start % per_word :][: stop - start]


@dataclass(frozen=True, kw_only=True)
class AwqTensor(IntegerTensor):
    def integers(self, start: int, stop: int) -> Tensor:
        return self._rows("codes", start, stop)

    def zero_points(self, start: int, stop: int) -> Tensor:
        return self._rows("zero_points", start, stop)

    def _rows(self, role: str, start: int, stop: int) -> Tensor:
        fields = signed_fields(self.parts[role].read(start // 8, -(-stop // 8))[..., None], 4)
        return fields.mT[:, _AWQ_FIELDS].flatten(0, 1)[start % 8 :][: stop - start]


def gptq(settings: Mapping[str, Any]) -> Scheme:
    setting(settings, "is_marlin_format", [False], False, "GPTQ")
    setting(settings, "pack_dtype", ["int32"], "int32", "GPTQ")
    setting(settings, "adapter", [None], None, "GPTQ")
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = setting(settings, key, ["gptq", "gptq_v2"], "gptq", "GPTQ")
    return _scheme("GPTQ", settings, int(version == "gptq"), bool(settings.get("sym", True)))


def awq(settings: Mapping[str, Any]) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        setting(settings, key, ["gemm"], "gemm", "AWQ")
    if settings.get("backend") in ("llm-awq", "llm_awq"):
        raise refusal("AWQ weights in llm-awq's layout")
    return _scheme("AWQ", settings, None, not settings.get("zero_point", True))


def auto_round(settings: Mapping[str, Any]) -> Scheme:
    setting(settings, "data_type", ["int"], "int", "AutoRound")
    setting(settings, "rotation_config", [None], None, "AutoRound")
    packing = setting(settings, "packing_format", _AUTO_ROUND_PACKINGS, None, "AutoRound")
    return _scheme("AutoRound", settings, _AUTO_ROUND_PACKINGS[packing], bool(settings.get("sym", True)))


def _scheme(name: str, settings: Mapping[str, Any], zero_offset: int | None, symmetric: bool) -> Scheme:
    bits = setting(settings, "bits", [4] if zero_offset is None else [4, 8], settings.get("w_bit"), name)
    by_module = [settings.get("dynamic"), settings.get("extra_config")]
    exceptions = [item for table in by_module if isinstance(table, dict) for item in table.values()]
    layers = [settings, *(item for item in exceptions if isinstance(item, dict))]
    symmetric = symmetric and all(item.get("sym", True) for item in layers)
    details = {
        "symmetric": symmetric,
        # AutoRound's symmetric grid maps a group's largest value to -8, whatever its sign.
        "signed_scales": symmetric and (name == "AutoRound" or "autoround_version" in settings),
        "reordered": any(item.get("desc_act") for item in layers) and not settings.get("static_groups"),
    }
    sizes = [item.get("group_size") for item in layers]
    return Scheme(f"{bits}-bit {name}", True, partial(_assemble, zero_offset, sizes, details))


def _assemble(
    zero_offset: int | None,
    group_sizes: list[Any],
    details: dict[str, bool],
    tensor: StoredTensor,
    tensors: Mapping[str, StoredTensor],
) -> IntegerTensor | None:
    if tensor.name.endswith(".scales") and f"{tensor.name.removesuffix('scales')}qweight" not in tensors:
        raise refusal(f"AWQ weights with scaled activation functions ({tensor.name})")
    if not tensor.name.endswith(".qweight"):
        return None
    parts = Parts(tensors, tensor.name.removesuffix("qweight"))
    scales = parts.take("scales", FLOATS, None, None)
    groups, rows = scales.shape
    zeros = parts.take("qzeros", _WORDS, groups, None)
    bits = 32 * zeros.shape[1] / rows  # a module may have other bits than the rest
    if bits != 4 and (bits != 8 or zero_offset is None):
        raise parts.misfit(zeros)
    codes = parts.take("qweight", _WORDS, None, rows // 8 if zero_offset is None else rows)
    columns = codes.shape[0] * (1 if zero_offset is None else 32 // int(bits))
    if (size := group_size_of(columns, groups, group_sizes)) == 0:
        raise parts.misfit(scales)
    find = parts.take if details["reordered"] else parts.optional
    stored = {"codes": transposed(codes), "scales": transposed(scales), "zero_points": transposed(zeros)}
    found = {**stored, "groups": find("g_idx", (torch.int32, torch.int64), columns)}
    given = {**details, "bits": int(bits), "group_size": size, "reordered": details["reordered"] and groups > 1}
    if zero_offset is None:
        return AwqTensor.of(f"{parts.stem}weight", (rows, columns), found, **given)
    return GptqTensor.of(f"{parts.stem}weight", (rows, columns), found, **given, zero_offset=zero_offset)
