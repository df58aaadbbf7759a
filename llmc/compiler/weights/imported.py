"""The weights of a checkpoint that is already quantized: as values for the tracer, and as its own integers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.checkpoint.quantized import IntegerTensor, PackedTensor
from llmc.compiler.input_files import check_unchanged, file_stamp
from llmc.compiler.weights.base import StoredWeight, Weight
from llmc.compiler.weights.quantized import Grid, QuantizedTile, QuantizedWeight
from llmc.errors import InputError, UnsupportedError

Decoder = Callable[[PackedTensor, int, int], Tensor]

_TRANSPOSED_TILE = 2**22  # elements; each tile of a matrix that is stored transposed costs a pass over all of it


class PackedWeight(StoredWeight):
    """A packed matrix's values. `decoder` replaces the tensor's own."""

    tensor: PackedTensor

    def __init__(
        self, name: str, tensor: PackedTensor, file_digest: Callable[[Path], str], decoder: Decoder | None = None
    ) -> None:
        super().__init__(name, tensor.shape, tensor, file_digest)
        self._decoder = decoder
        self._stamps = {part.path: file_stamp(part.path) for part in tensor.parts.values()}

    @property
    def tile_rows(self) -> int:
        return max(1, _TRANSPOSED_TILE // self.shape[1]) if self.tensor.parts["codes"].strides else super().tile_rows

    def read_stored(self, start: int, stop: int) -> Tensor:
        stop = min(stop, self.rows)
        return self._decoder(self.tensor, start, stop) if self._decoder else self.tensor.read(start, stop)

    def check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if stamp:
                check_unchanged(path, stamp)

    def identity(self) -> tuple[Any, ...]:
        details = [getattr(self.tensor, item.name) for item in fields(self.tensor) if item.kw_only]
        files = [self.file_digest(part.path) for part in self.tensor.parts.values()]
        return type(self.tensor).__name__, self.tensor.name, files, details[1:]  # the first is `parts`


class ColumnOrder(Weight):
    """The indices that sort a matrix's columns by group."""

    def __init__(self, source: PackedWeight, tensor: IntegerTensor) -> None:
        self.source, self.tensor = source, tensor
        self.shape, self.name = (source.shape[1],), f"{source.name}_order"

    def read_rows(self, start: int, stop: int) -> Tensor:
        return self.tensor.groups().argsort(stable=True)[start:stop].float()

    def identity(self) -> tuple[Any, ...]:
        return (self.source.key,)


class KeptWeight(QuantizedWeight):
    """A checkpoint's own integers. With activation order, its columns come in `ColumnOrder`."""

    def __init__(self, source: PackedWeight, tensor: IntegerTensor, grid: Grid) -> None:
        super().__init__(source.shape, grid, source.name)
        self.source, self.tensor = source, tensor

    @property
    def tile_rows(self) -> int:
        return self.source.tile_rows

    def read_quantized(self, start: int, stop: int) -> QuantizedTile:
        tensor, stop = self.tensor, min(stop, self.rows)
        try:
            integers, scales, groups = tensor.integers(start, stop), tensor.scales(start, stop), tensor.groups()
            if tensor.symmetric and "zero_points" in tensor.parts:
                tensor.checked_zero_points(start, stop)
        finally:
            self.source.check_unchanged()
        if not scales.isfinite().all():
            raise InputError(f"The scales of {tensor.name} hold NaN or infinity. Download the checkpoint again.")
        if not self.grid.signed_scales and scales.min() < 0:
            raise UnsupportedError(
                f"{tensor.name} has negative scales, which its config does not declare and a chosen target cannot "
                "hold. Add --requantize."
            )
        if (stored := self.grid.storable(scales + 0.0)).isinf().any():  # the sum turns -0 into 0
            raise UnsupportedError(f"{tensor.name} has scales too large for 16 bits. Add --requantize -p FP32.")
        if self.grid.bfloat16_scales:
            # This grid's least scale is large enough to matter, so the integers of a smaller one shrink instead.
            shrunk = scales / stored
            integers = (integers * shrunk.where(shrunk < 0.99, 1).index_select(1, groups)).round().to(integers.dtype)
        integers = integers.index_select(1, groups.argsort(stable=True)) if tensor.reordered else integers
        return QuantizedTile(integers.contiguous(), stored)

    def read_zero_points(self, start: int, stop: int) -> Tensor:
        return self.tensor.zero_points(start, min(stop, self.rows)).to(torch.int8).contiguous()

    def identity(self) -> tuple[Any, ...]:
        return self.source.key, astuple(self.grid)
