"""Runs a static graph as calls of shared functions, each with its own layer's weights bound as inputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from llmc.bundle.functions import Call, Function, WeightInput
from llmc.errors import InputError
from llmc.runtime.arrays import Port
from llmc.runtime.engines.openvino_import import import_without_telemetry

openvino = import_without_telemetry("openvino")


@dataclass
class _Shared:
    """A compiled function or a weight, in a wrapper because OpenVINO's objects take no weak reference."""

    item: Any


class Request(NamedTuple):
    """An inference request, ready to run once its graph's inputs are bound."""

    compiled: Any
    request: Any
    ports: Mapping[str, str]  # the compiled model's input or output -> the graph's
    shared: Sequence[_Shared] = ()  # keeps its function and its weights loaded

    @classmethod
    def whole(cls, compiled: Any) -> Request:
        """Returns the one request of a graph that holds its own weights."""
        names = {name: name for port in (*compiled.inputs, *compiled.outputs) for name in port.names}
        return cls(compiled, compiled.create_infer_request(), names)


class FunctionLoader:
    """Loads each function and each weight once for all layers and shapes, and frees it when no graph uses it."""

    def __init__(
        self,
        functions: Mapping[str, Function],
        weights_file: Path,
        prepare: Callable[[Function], Any],
        zeros: Callable[[Port], np.ndarray],
    ) -> None:
        """`prepare` imports or compiles a function, and `zeros` allocates memory that the device reads in place."""
        self._functions, self._weights_file, self._prepare, self._zeros = functions, weights_file, prepare, zeros
        self._loaded: WeakValueDictionary[object, _Shared] = WeakValueDictionary()

    def request(self, call: Call) -> Request:
        """Returns a request with the call's weights bound. Each call has its own, so a step rebinds nothing."""
        function = self._functions[call.function]
        shared = [self._shared(call.function, self._prepare, function)]
        compiled = shared[0].item
        request = compiled.create_infer_request()
        with self._weights_file.open("rb") as file:
            for weight, offset in zip(function.weights, call.offsets, strict=True):
                port = compiled.input(weight.name)
                key = (offset, weight.stored, port.element_type.get_type_name(), *port.shape)
                shared.append(self._shared(key, self._read, file, offset, weight, port))
                request.set_tensor(port, openvino.Tensor(shared[-1].item, port.shape, port.element_type))
        return Request(compiled, request, call.ports, shared)

    def _shared(self, key: object, make: Callable[..., Any], *arguments: Any) -> _Shared:
        return self._loaded.get(key) or self._loaded.setdefault(key, _Shared(make(*arguments)))

    def _read(self, file: BufferedReader, offset: int, weight: WeightInput, port: Any) -> np.ndarray:
        """Returns the bytes of one weight input."""
        memory = self._zeros(Port((math.prod(port.shape) * port.element_type.bitwidth // 8,), np.dtype(np.uint8)))
        size = len(memory) * (2 if weight.stored == "float32" else 1)
        stored = memory if weight.stored == "same" else np.empty(size, np.uint8)
        file.seek(offset)
        if file.readinto(stored.data) != size:
            raise InputError(f"{self._weights_file} ends before a weight that it should hold. Copy the bundle again.")
        if weight.stored == "float32":
            memory.view(np.float16)[:] = stored.view(np.float32)
        elif weight.stored == "by_row":
            groups, rows, _ = port.shape
            block = np.dtype((np.void, len(memory) // (groups * rows)))
            memory.view(block).reshape(groups, rows)[:] = stored.view(block).reshape(rows, groups).T
        return memory


class RequestChain:
    """A static graph that runs its requests in turn. Each reads the earlier ones' outputs where they lie."""

    def __init__(self, requests: Sequence[Request], copied: Collection[str] = ()) -> None:
        """The caller's arrays are bound in place, except the inputs named in `copied`.

        Those are copied once a step into a tensor of the device's. A plugin would copy them for every request.
        """
        self._requests = requests
        self._readers: dict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self._bound: dict[str, np.ndarray] = {}
        self._copies: dict[str, Any] = {}
        inputs: dict[str, Port] = {}
        written: dict[str, Any] = {}
        for compiled, request, names, _ in requests:
            for port in compiled.inputs:
                if (name := names.get(port.any_name)) in written:
                    request.set_tensor(port, written[name])
                elif name in self._copies:
                    request.set_tensor(port, self._copies[name])
                elif name:
                    inputs[name] = Port(tuple(port.shape), port.element_type.to_dtype())
                    self._readers[name].append((request, port))
                    if name in copied:
                        self._copies[name] = request.get_tensor(port)
            for port in compiled.outputs:
                written |= {names[own]: request.get_tensor(port) for own in port.names if own in names}
        self.inputs: Mapping[str, Port] = inputs
        self._outputs = {name: tensor.data for name, tensor in written.items()}

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        for name, array in feed.items():
            if name in self._copies:
                self._copies[name].data[...] = array
            elif self._bound.get(name) is not array:
                self._bound[name] = array
                for request, port in self._readers[name]:
                    request.set_tensor(port, openvino.Tensor(array, shared_memory=True))
        for item in self._requests:
            item.request.infer(share_outputs=True)
        return self._outputs
