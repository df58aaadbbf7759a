"""ONNX Runtime with its telemetry off, and the binding helpers that its engines share."""

from __future__ import annotations

import os
from collections.abc import Iterable
from importlib import import_module
from typing import Any

import numpy as np

from llmc.runtime.engines.base import Port

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read when the library loads
onnxruntime: Any = import_module("onnxruntime")
onnxruntime.disable_telemetry_events()

_ERRORS_ONLY = 3


def session_options(threads: int | None) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    options.intra_op_num_threads = threads or 0
    return options


def ports(arguments: Iterable[Any], free: int = 0) -> dict[str, Port]:
    """Returns a session's inputs or outputs as ports, with `free` in place of each dynamic dimension."""

    def port(argument: Any) -> Port:
        name = argument.type.removeprefix("tensor(").removesuffix(")")
        shape = tuple(size if isinstance(size, int) else free for size in argument.shape)
        return Port(shape, np.dtype("float32" if name == "float" else name))

    return {argument.name: port(argument) for argument in arguments}


def adapter_ports(session: Any) -> dict[str, Port]:
    """Returns the inputs that have a default, which in llmc's graphs are the adapter's factors, with a rank of 0."""
    return ports(session.get_overridable_initializers())


def bind_input(binding: Any, name: str, array: np.ndarray) -> None:
    """Binds an input by address, so the caller must keep the array alive."""
    binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)


def bind_output(binding: Any, name: str, array: np.ndarray) -> None:
    binding.bind_output(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
