"""Finds the tensors in a safetensors file.

The safetensors package maps the file and does not give offsets, so the header is read here: eight bytes of length,
then JSON.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import torch

from llmc.compiler.checkpoint.files import GET_AGAIN, MAX_HEADER_BYTES, open_weights
from llmc.compiler.checkpoint.stored_tensor import StoredTensor
from llmc.errors import InputError, UnsupportedError
from llmc.units import format_size

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
}


def read_safetensors_header(path: str | Path) -> dict[str, StoredTensor]:
    path = Path(path).absolute()
    with open_weights(path) as file:
        length = header_length(file.read(9), path)
        file.seek(8)
        return parse_header(file.read(length), length, path, path.stat().st_size)


def header_length(head: bytes, path: Path) -> int:
    """Returns the length of the JSON header, given the file's first nine bytes."""
    length = int.from_bytes(head[:8], "little")
    if head[8:9] != b"{" or length < 2:
        raise InputError(f"{path} is not a safetensors file, or its start is damaged. {GET_AGAIN}")
    if length > MAX_HEADER_BYTES:
        raise InputError(
            f"{path} claims a header of {length:,} bytes, over the limit of {format_size(MAX_HEADER_BYTES)}. "
            f"It is probably damaged. {GET_AGAIN}"
        )
    return length


def parse_header(header: bytes, length: int, path: Path, file_size: int) -> dict[str, StoredTensor]:
    data_start = 8 + length
    if file_size < data_start:
        raise InputError(f"{path} is cut short, inside its header. {GET_AGAIN}")
    try:
        entries = json.loads(header)
    except (ValueError, RecursionError):
        raise InputError(f"{path} has a damaged header. {GET_AGAIN}") from None
    entries.pop("__metadata__", None)
    tensors = {name: _tensor(name, entry, path, data_start) for name, entry in entries.items()}
    end = data_start
    for tensor in sorted(tensors.values(), key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset < end:
            raise InputError(f"{path} is damaged: {tensor.name} overlaps another tensor. {GET_AGAIN}")
        end = tensor.offset + tensor.nbytes
    if file_size < end:
        raise InputError(f"{path} is cut short: it has {file_size:,} of {end:,} bytes. {GET_AGAIN}")
    return tensors


def _tensor(name: str, entry: Any, path: Path, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, begin, end)
        ):
            if dtype not in _DTYPES:
                raise UnsupportedError(
                    f"{name} in {path} has type {dtype}, which llmc cannot read. Use the bf16, fp16 or fp32 checkpoint."
                )
            if len(shape) <= 64 and math.prod(shape) * _DTYPES[dtype].itemsize == end - begin:
                return StoredTensor(name, path, tuple(shape), _DTYPES[dtype], data_start + begin)
    raise InputError(f"{path} has a damaged header: the entry for {name} is invalid. {GET_AGAIN}")
