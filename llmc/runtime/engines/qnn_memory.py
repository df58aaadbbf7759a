"""Memory that the CPU and the NPU both map. The driver copies any other buffer at every step."""

from __future__ import annotations

import logging
import weakref
from functools import cache
from typing import Any

import numpy as np

from llmc.runtime.arrays import Port
from llmc.runtime.engines.ort_support import onnxruntime, session_options
from llmc.runtime.engines.qnn_support import SHARED_MEMORY, add_npu

log = logging.getLogger("llmc")

_QUALCOMM = 0x5143  # its vendor id
# An ONNX model whose one float input is its output. The runtime has no `onnx` package to build it with.
_EMPTY_MODEL = bytes.fromhex(
    "0808 3a25 12016d 5a0f0a0178120a0a08080112040a020801 620f0a0178120a0a08080112040a020801 4202100d"
)


class SharedMemory:
    """Allocates through a session of its own, because an array keeps its allocator's session loaded."""

    def __init__(self) -> None:
        options = session_options(1)
        add_npu(options, None, SHARED_MEMORY)
        self._session = onnxruntime.InferenceSession(_EMPTY_MODEL, options, enable_fallback=False)
        # Only the native binding can name a device's host-accessible memory.
        native = onnxruntime.capi._pybind_state.OrtDevice
        self._device = native(native.cpu(), int(onnxruntime.OrtDeviceMemoryType.HOST_ACCESSIBLE), _QUALCOMM, 0)
        self._addresses: set[int] = set()

    def zeros(self, port: Port) -> np.ndarray:
        value = self._session._sess.create_ortvalue_from_shape_and_type(port.shape, port.dtype, self._device)
        array = value.numpy()  # a view, which keeps the allocation alive
        array.fill(0)
        self._addresses.add(array.ctypes.data)
        weakref.finalize(array, self._addresses.discard, array.ctypes.data)
        return array

    def holds(self, array: np.ndarray) -> bool:
        """Returns whether the array starts where one from `zeros` does."""
        return array.ctypes.data in self._addresses

    def bind_input(self, binding: Any, name: str, array: np.ndarray) -> None:
        binding._iobinding.bind_input(name, self._device, array.dtype.type, array.shape, array.ctypes.data)


@cache
def shared_memory() -> SharedMemory | None:
    """Returns the process's allocator, or None if the driver or this ONNX Runtime has none."""
    try:
        memory = SharedMemory()
        memory.zeros(Port((1,), np.dtype(np.uint8)))
    except Exception as error:
        log.debug("The NPU's shared memory is not available: %s", error)
        return None
    return memory
