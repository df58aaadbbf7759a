"""Reads what Qualcomm's compiler declares in a context binary, through the QnnSystem library of onnxruntime-qnn."""

from __future__ import annotations

import ctypes
import struct
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

# Offsets in 8-byte words, into QnnSystemInterface_t and into version 3 of the binary's and the graph's info.
_CREATE, _GET_BINARY_INFO, _FREE = 4, 5, 7
_GRAPH_COUNT, _GRAPHS = 12, 13
_BLOB_SIZE, _BLOB = 8, 9
# QnnHtpSystemContext_GraphBlobInfo_t, and then QnnHtpSystemContext_GraphBlobInfoV2_t.
_BLOB_FORMAT = struct.Struct("<I4xQ24xI52xQ8x")
_VERSION_3 = 3
_LOW = 0xFFFFFFFF


@dataclass(frozen=True)
class DeclaredMemory:
    ddr_tensors: int  # bytes of intermediate tensors that live in main memory
    spill_fill: int  # bytes of the buffer for tensors that are moved out of on-chip memory and back


def declared_memory(binary: Path) -> DeclaredMemory:
    """Returns the figures of a binary that holds one graph."""
    library = ctypes.CDLL(str(files("onnxruntime_qnn") / "libQnnSystem.so"))
    providers, context, info = POINTER(POINTER(c_uint64))(), c_void_p(), POINTER(c_uint64)()
    library.QnnSystemInterface_getProviders(byref(providers), byref(c_uint32()))
    functions, content = providers[0], binary.read_bytes()
    CFUNCTYPE(c_uint64, c_void_p)(functions[_CREATE])(byref(context))
    try:
        read = CFUNCTYPE(c_uint64, c_void_p, c_char_p, c_uint64, c_void_p, c_void_p)(functions[_GET_BINARY_INFO])
        failed = read(context, content, len(content), byref(info), byref(c_uint64()))
        if failed or info[0] & _LOW != _VERSION_3 or info[_GRAPH_COUNT] & _LOW != 1:
            raise ValueError(f"{binary} is not a context binary of version 3 with one graph")
        graph = ctypes.cast(info[_GRAPHS], POINTER(c_uint64))
        blob = ctypes.string_at(graph[_BLOB], graph[_BLOB_SIZE] & _LOW)
    finally:
        CFUNCTYPE(c_uint64, c_void_p)(functions[_FREE])(context)
    first_version, spill_fill, second_version, ddr_tensors = _BLOB_FORMAT.unpack(blob)
    if (first_version, second_version) != (1, 2):
        raise ValueError(f"{binary} describes its graph in an unknown form")
    return DeclaredMemory(ddr_tensors, spill_fill)
