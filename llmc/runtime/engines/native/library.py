"""Loads the C library, and declares the functions of native/include/llmc.h."""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from llmc.errors import UnsupportedError

_ABI_VERSION = 1
_FOLDER = Path(__file__).parent
_REBUILD = "run `pip install .` in llmc's source folder again, or choose another target"


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    BAD_FILE = 2
    NO_MEMORY = 3
    CONTEXT_FULL = 4
    CANNOT_RESUME = 5
    NOT_FINITE = 6


class Parts(IntEnum):
    HISTORY = 1
    RECENT = 2


class Options(ctypes.Structure):
    _fields_ = (("threads", c_uint32), ("kernels", c_char_p), ("max_memory", c_uint64), ("stream_weights", c_bool))


class Info(ctypes.Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("vocabulary", "logits", "context", "threads")),
        ("memory", c_uint64),
        ("kernels", c_char_p),
    )


_FUNCTIONS: dict[str, tuple[Any, ...]] = {  # the result's type, then the arguments'
    "llmc_last_error": (c_char_p,),
    "llmc_kernels": (c_char_p, c_size_t),
    "llmc_open": (c_int, c_char_p, POINTER(Options), POINTER(c_void_p)),
    "llmc_close": (None, c_void_p),
    "llmc_describe": (POINTER(Info), c_void_p),
    "llmc_step": (c_int, c_void_p, c_void_p, c_size_t, c_size_t, c_void_p),
    "llmc_go_back": (c_int, c_void_p, c_size_t),
    "llmc_can_go_back": (c_bool, c_void_p, c_int, c_size_t),
    "llmc_expect_length": (None, c_void_p, c_size_t),
    "llmc_use_adapter": (c_int, c_void_p, c_char_p),
    "llmc_snapshot_size": (c_size_t, c_void_p, c_int, c_size_t),
    "llmc_save": (c_int, c_void_p, c_int, c_size_t, c_void_p, c_size_t),
    "llmc_restore": (c_int, c_void_p, c_void_p, c_size_t),
}


def load_library() -> ctypes.CDLL:
    """Returns the library that `LLMC_NATIVE_LIBRARY` names, or else the one that was built at installation."""
    if path := os.environ.get("LLMC_NATIVE_LIBRARY") or next(_FOLDER.glob("libllmc.*"), None):
        return _load(str(path))
    log = _FOLDER / "build.log"
    raise UnsupportedError(
        "The native target needs llmc's C library, which was not built when llmc was installed"
        f"{f' ({log} says why)' if log.exists() else ''}. Install GCC or Clang and {_REBUILD}."
    )


@cache
def _load(path: str) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(path)
        version = library.llmc_abi_version()
    except (OSError, AttributeError) as error:
        raise UnsupportedError(f"Cannot load llmc's C library: {error}. To rebuild it, {_REBUILD}.") from None
    if version != _ABI_VERSION:
        raise UnsupportedError(f"{path} is from another version of llmc. To rebuild it, {_REBUILD}.")
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def kernel_sets() -> list[str]:
    """Returns the names of the kernel sets that this processor runs, the fastest first."""
    return [name.decode() for name in takewhile(bool, map(load_library().llmc_kernels, count()))]
