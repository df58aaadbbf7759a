"""Finds the tensors in a `torch.save` file, in the zip format or the one before PyTorch 1.6.

The pickle is read with stand-ins for the few functions that rebuild tensors, so nothing in it runs and no weight is
loaded. `torch.load` on the meta device cannot do this job (as of torch 2.13). For the old format it reads every
storage and gives no offsets. For the zip format it computes them, wrongly if another tool has rewritten the archive,
and it crashes on a big-endian file.
"""

from __future__ import annotations

import collections
import io
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from llmc.compiler.checkpoint.files import GET_AGAIN, MAX_HEADER_BYTES, open_weights
from llmc.compiler.checkpoint.stored_tensor import StoredTensor
from llmc.errors import InputError, UnsupportedError
from llmc.units import format_size

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "BFloat16Storage": torch.bfloat16,
    "HalfStorage": torch.float16,
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "ShortStorage": torch.int16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
}
_RESAVE = "Load the model with transformers and write it again with save_pretrained."


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype


class _View(NamedTuple):
    storage: _Storage
    first: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_Extents = dict[str, range]
"""The byte range of each storage in the file."""


def read_torch_header(path: str | Path) -> dict[str, StoredTensor]:
    path = Path(path).absolute()
    with open_weights(path) as file:
        try:
            state, extents = (_read_zip if file.peek(2).startswith(b"PK") else _read_legacy)(file, path)
            if isinstance(state, dict) and isinstance(state.get("state_dict"), dict):
                state = state["state_dict"]
            views = state.items() if isinstance(state, dict) else ()
            tensors = {name: _tensor(name, view, extents, path) for name, view in views if isinstance(view, _View)}
        except InputError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(f"{path} is cut short, damaged, or not a PyTorch checkpoint. {GET_AGAIN}") from error
    if not tensors:
        raise InputError(f"{path} holds no named tensors. {_RESAVE}")
    return tensors


def _read_zip(file: io.BufferedReader, path: Path) -> tuple[Any, _Extents]:
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if members["data.pkl"].file_size > MAX_HEADER_BYTES:
            raise InputError(f"{path} has a header over the limit of {format_size(MAX_HEADER_BYTES)}. {_RESAVE}")
        if "byteorder" in members and archive.open(members["byteorder"]).read(8) != b"little":
            raise UnsupportedError(f"{path} was saved on a big-endian machine. {_RESAVE}")
        state = _Unpickler(io.BytesIO(archive.read(members["data.pkl"])), path).load()
    extents = {}
    for name, member in members.items():
        if name.startswith("data/"):
            if member.compress_type != zipfile.ZIP_STORED:
                raise UnsupportedError(f"{path} was compressed after saving, so it cannot be read in parts. {_RESAVE}")
            # The member's own header has padding that the archive's directory does not list.
            file.seek(member.header_offset + 26)
            start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            extents[name.removeprefix("data/")] = range(start, start + member.file_size)
    return state, extents


def _read_legacy(file: io.BufferedReader, path: Path) -> tuple[Any, _Extents]:
    """Reads the format before PyTorch 1.6: five pickles, then each storage preceded by its element count."""
    head = io.BytesIO(file.read(MAX_HEADER_BYTES))
    if _Unpickler(head, path).load() != _LEGACY_MAGIC:
        raise ValueError("wrong magic number")
    _protocol, _system = _Unpickler(head, path).load(), _Unpickler(head, path).load()
    unpickler = _Unpickler(head, path)
    state = unpickler.load()
    keys = _Unpickler(head, path).load()
    extents, position = {}, head.tell()
    for key in keys:
        file.seek(position)
        (count,) = struct.unpack("<Q", file.read(8))
        extents[key] = range(position + 8, position + 8 + count * unpickler.dtypes[key].itemsize)
        position = extents[key].stop
    return state, extents


def _tensor(name: str, view: _View, extents: _Extents, path: Path) -> StoredTensor:
    shape, strides, (key, dtype) = tuple(view.shape), tuple(view.strides), view.storage
    if not isinstance(name, str) or not all(type(n) is int and n >= 0 for n in (view.first, *shape, *strides)):
        raise ValueError(f"bad layout for {name}")
    offset = extents[key].start + view.first * dtype.itemsize
    span = 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if span and offset + span * dtype.itemsize > min(extents[key].stop, path.stat().st_size):
        raise InputError(f"{path} is cut short or damaged: part of {name} is missing. {GET_AGAIN}")
    row_major = torch.empty_strided(shape, strides, device="meta").is_contiguous()
    return StoredTensor(name, path, shape, dtype, offset, None if row_major else strides)


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: io.BytesIO, path: Path) -> None:
        super().__init__(data, encoding="utf-8")
        self._path = path
        self.dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _View(*arguments[:4])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda view, *_: view
            case "torch" | "torch.cuda", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        raise UnsupportedError(
            f"{self._path} holds more than plain weights: loading it would run {module}.{name}. "
            "If you trust it, save its weights as safetensors and export those."
        )

    def persistent_load(self, saved: Any) -> _Storage:
        _kind, dtype, key, _device, _count, *storage_view = saved
        if not isinstance(dtype, torch.dtype) or any(storage_view):
            raise ValueError("unknown kind of storage")
        self.dtypes[key] = dtype
        return _Storage(key, dtype)
