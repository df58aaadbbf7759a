"""Matrices of 8-bit or 4-bit floats with a scale for each block: FP8, MXFP8, MXFP4 and NVFP4."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.checkpoint.quantized.packed import FLOATS, PackedTensor, Parts, Scheme, setting
from llmc.compiler.checkpoint.stored_tensor import StoredTensor

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # a power of two, stored as its exponent plus 127
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_E2M1_PAIRS = torch.cartesian_prod(_E2M1, _E2M1).flip(1)  # a byte's two values, the low nibble first

Block = tuple[int, int]  # the rows and columns that share a scale


@dataclass(frozen=True, kw_only=True)
class SmallFloatTensor(PackedTensor):
    """A matrix or a stack of them. The parts are "codes" and "scales", and for NVFP4 a "factor" or a "divisor"."""

    block: Block
    transposed: bool = False  # a stack whose matrices the model holds as [inputs, outputs]

    def decode(self, start: int, stop: int) -> Tensor:
        codes, stacked = self.parts["codes"].read(start, stop), len(self.shape) == 3
        if codes.dtype == torch.uint8:
            values = _E2M1_PAIRS[codes.flatten(len(self.shape) - 1).int()].flatten(-2)
        else:
            values = codes.float()
        first = 0 if stacked else start
        blocks = torch.arange(first, first + values.shape[-2]) // self.block[0]
        if stacked:
            scales = self._scales(start, stop)[:, blocks]
        else:
            scales = self._scales(int(blocks[0]), int(blocks[-1]) + 1)[blocks - blocks[0]]
        if padding := -values.shape[-1] % self.block[1]:
            values *= scales.repeat_interleave(self.block[1], -1)[..., :-padding]
        else:
            values.unflatten(-1, (-1, self.block[1])).mul_(scales[..., None])
        return values.mT if self.transposed else values

    def _scales(self, start: int, stop: int) -> Tensor:
        scales = self.parts["scales"].read(start, stop)
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype in _EXPONENTS else scales).float()
        if "factor" in self.parts:
            return scales * self.parts["factor"].read().float()
        return scales / self.parts["divisor"].read().float() if "divisor" in self.parts else scales


def assemble_float8(parts: Parts, suffix: str, blocks: Collection[Block]) -> SmallFloatTensor:
    """Returns the FP8 matrix or stack named `parts.stem`. It has a scale in all, for each row, or for each block."""
    codes, scales = parts.take("", FLOAT8), parts.take(suffix, (*FLOATS, *_EXPONENTS))
    *stack, rows, columns = codes.shape
    for height, width in [*blocks, (rows, columns), (1, columns)]:
        shape = (*stack, -(-rows // (height or rows)), -(-columns // (width or columns)))
        squeezed = len(scales.shape) < len(shape) and _without_ones(shape) == _without_ones(scales.shape)
        if len(stack) < 2 and (scales.shape == shape or (squeezed and not scales.strides)):
            found = {"codes": codes, "scales": replace(scales, shape=shape)}
            return SmallFloatTensor.of(parts.stem, codes.shape, found, block=(height, width))
    raise parts.misfit(scales)


def assemble_float4(parts: Parts, codes_suffix: str, outer: Mapping[str, str]) -> SmallFloatTensor:
    """Returns an NVFP4 matrix, or without `outer` an MXFP4 one. `outer` gives the suffix of its overall scale."""
    codes, size = parts.take(codes_suffix, [torch.uint8], None, None), 16 if outer else 32
    rows, columns = codes.shape[0], 2 * codes.shape[1]
    found = {"codes": codes, "scales": parts.take("_scale", FLOAT8[:1] if outer else _EXPONENTS, rows, columns // size)}
    for role, suffix in outer.items():
        found[role] = parts.take(suffix, FLOATS)
        if math.prod(found[role].shape) != 1:
            raise parts.misfit(found[role])
    return SmallFloatTensor.of(parts.stem, (rows, columns), found, block=(1, size))


def declared_block(size: Any) -> list[Block]:
    fits = isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)
    return [(size[0], size[1])] if fits else []


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def fp8(settings: Mapping[str, Any]) -> Scheme:
    return Scheme("FP8", False, partial(_float8, declared_block(settings.get("weight_block_size"))), True)


def _float8(blocks: list[Block], tensor: StoredTensor, tensors: Mapping[str, StoredTensor]) -> PackedTensor | None:
    if tensor.dtype not in FLOAT8 or len(tensor.shape) < 2:
        return None
    parts = Parts(tensors, tensor.name)
    # Despite its name, `_scale_inv` is a factor too.
    return assemble_float8(parts, "_scale_inv" if "_scale_inv" in parts else "_scale", blocks)


def modelopt(settings: Mapping[str, Any]) -> Scheme:
    if setting(settings, "quant_algo", ["fp8", "nvfp4"], None, "ModelOpt") == "fp8":
        return fp8({})
    return Scheme("NVFP4", False, _modelopt_float4, True)


def _modelopt_float4(tensor: StoredTensor, tensors: Mapping[str, StoredTensor]) -> PackedTensor | None:
    if tensor.dtype != torch.uint8 or not tensor.name.endswith(".weight"):
        return None
    return assemble_float4(Parts(tensors, tensor.name), "", {"factor": "_scale_2"})


def mxfp4(_settings: Mapping[str, Any]) -> Scheme:
    return Scheme("MXFP4", False, _stacked_mxfp4)


def _stacked_mxfp4(tensor: StoredTensor, tensors: Mapping[str, StoredTensor]) -> PackedTensor | None:
    if not tensor.name.endswith("_blocks"):
        return None
    parts = Parts(tensors, tensor.name.removesuffix("_blocks"))
    codes = parts.take("_blocks", [torch.uint8], None, None, None, 16)
    experts, outputs, blocks, _ = codes.shape
    found = {"codes": codes, "scales": parts.take("_scales", _EXPONENTS, experts, outputs, blocks)}
    return SmallFloatTensor.of(parts.stem, (experts, 32 * blocks, outputs), found, block=(1, 32), transposed=True)
