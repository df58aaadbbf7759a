"""The formats of bitsandbytes: 4-bit indices into a table (NF4 or FP4), and LLM.int8's rows."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.checkpoint.quantized.packed import FLOATS, PackedTensor, Parts, Scheme, nibbles, refusal, setting
from llmc.compiler.checkpoint.stored_tensor import StoredTensor

_LONGEST_STATE = 4096  # bytes of JSON; real ones have about 150


@dataclass(frozen=True, kw_only=True)
class TableTensor(PackedTensor):
    """Blocks run on from one row to the next. With "outer_scales", the scales are themselves 8-bit indices."""

    block: int
    outer_block: int = 0
    outer_offset: float = 0.0

    def decode(self, start: int, stop: int) -> Tensor:
        first, last = start * self.shape[1], stop * self.shape[1]
        # The first of a byte's two values is its high nibble.
        codes = nibbles(self.parts["codes"].read(first // 2, -(-last // 2))).view(-1, 2).flip(1).flatten()
        levels = self.parts["levels"].read().float()[codes[first % 2 :][: last - first].int()]
        scales = self._scales(first // self.block, -(-last // self.block))
        return (levels * _spread(scales, self.block, first, last)).view(stop - start, -1)

    def _scales(self, first: int, last: int) -> Tensor:
        scales = self.parts["scales"].read(first, last)
        if "outer_scales" not in self.parts:
            return scales.float()
        outer = self.parts["outer_scales"].read(first // self.outer_block, -(-last // self.outer_block)).float()
        levels = self.parts["scale_levels"].read().float()[scales.int()]
        return levels * _spread(outer, self.outer_block, first, last) + self.outer_offset


def _spread(scales: Tensor, block: int, first: int, last: int) -> Tensor:
    """Returns the scale of each element from `first` to `last`, given those of the blocks that they touch."""
    return scales[torch.arange(first, last) // block - first // block]


@dataclass(frozen=True, kw_only=True)
class Int8RowsTensor(PackedTensor):
    """Its scales are each row's largest magnitude."""

    def decode(self, start: int, stop: int) -> Tensor:
        return self.parts["codes"].read(start, stop) * self.parts["scales"].read(start, stop).float()[:, None] / 127


def bitsandbytes(settings: Mapping[str, Any]) -> Scheme:
    if settings.get("load_in_8bit"):
        return Scheme("bitsandbytes int8", False, _int8_rows, rounds_activations=True)
    kind = setting(settings, "bnb_4bit_quant_type", ["nf4", "fp4"], "fp4", "bitsandbytes")
    return Scheme(f"bitsandbytes {kind.upper()}", False, _table_indices)


def _int8_rows(tensor: StoredTensor, tensors: Mapping[str, StoredTensor]) -> PackedTensor | None:
    if tensor.dtype != torch.int8 or not tensor.name.endswith(".weight"):
        return None
    parts = Parts(tensors, tensor.name.removesuffix("weight"))
    codes, layout = parts.take("weight", [torch.int8], None, None), parts.optional("weight_format", [torch.uint8])
    if layout and parts.read(layout).any():
        raise refusal(f"bitsandbytes weights in a GPU's tiled layout ({layout.name})")
    found = {"codes": codes, "scales": parts.take("SCB", FLOATS, codes.shape[0]), "layout": layout}
    return Int8RowsTensor.of(tensor.name, codes.shape, found)


def _table_indices(tensor: StoredTensor, tensors: Mapping[str, StoredTensor]) -> PackedTensor | None:
    parts = Parts(tensors, tensor.name)
    suffix = next((name for kind in ("nf4", "fp4") if (name := f".quant_state.bitsandbytes__{kind}") in parts), None)
    if suffix is None:
        return None
    stored = parts.take(suffix, [torch.uint8], None)
    try:
        state = json.loads(parts.read(replace(stored, shape=(min(stored.nbytes, _LONGEST_STATE),))).numpy().tobytes())
        (rows, columns), block = map(int, state["shape"]), int(state["blocksize"])
        outer_block, offset = int(state.get("nested_blocksize", 1)), float(state.get("nested_offset", 0))
    except (ValueError, KeyError, TypeError, OverflowError):
        raise parts.misfit(stored) from None
    if min(rows, columns, block, outer_block) < 1 or tensor.nbytes != -(-rows * columns // 2) or tensor.strides:
        raise parts.misfit(tensor)
    blocks, nested = -(-rows * columns // block), "nested_blocksize" in state
    found = {
        "codes": replace(tensor, shape=(tensor.nbytes,), dtype=torch.uint8),  # the bytes may be saved as any type
        "scales": parts.take(".absmax", [torch.uint8] if nested else FLOATS, blocks),
        "levels": parts.take(".quant_map", FLOATS, 16),
        "state": stored,
    }
    if nested:
        found["outer_scales"] = parts.take(".nested_absmax", FLOATS, -(-blocks // outer_block))
        found["scale_levels"] = parts.take(".nested_quant_map", FLOATS, 256)
    details = {"block": block, "outer_block": outer_block, "outer_offset": offset}
    return TableTensor.of(tensor.name, (rows, columns), found, **details)
