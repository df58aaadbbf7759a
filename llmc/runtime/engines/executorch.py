"""ExecuTorch's own runtime, through its Python bindings. They take and return torch tensors."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from llmc.runtime.engines.base import Engine, LoadedGraph, Port
from llmc.runtime.manifest import GraphFile

import_module("executorch")  # so that a missing extra is reported under its own name
torch = import_module("torch")
# The public wrapper of this module imports ExecuTorch's whole compiler, which takes seconds.
bindings = import_module("executorch.extension.pybindings._portable_lib")
import_module("executorch.kernels.quantized")

_DTYPES = {2: np.int16, 4: np.int64, 6: np.float32}  # by ExecuTorch's ScalarType


class ExecuTorchEngine(Engine):
    def devices(self) -> dict[str, str]:
        return {"cpu": "ExecuTorch's runtime"}

    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        entry = self.target.settings["files"][graph.file]
        data = str(self.folder / entry["data"]) if "data" in entry else None
        with _log_captured():
            if self.threads and self.threads != bindings._threadpool_get_thread_count():
                bindings._unsafe_reset_threadpool(self.threads)
            module = bindings._load_for_executorch(str(self.folder / graph.file), data)
            return _Method(module, graph.method, entry["inputs"], entry["outputs"])


class _Method:
    def __init__(self, module: Any, name: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._module, self._name, self._outputs = module, name, outputs
        described = map(module.method_meta(name).input_tensor_meta, range(len(inputs)))
        self.inputs: Mapping[str, Port] = {
            port: Port(tuple(tensor.sizes()), np.dtype(_DTYPES[tensor.dtype()]))
            for port, tensor in zip(inputs, described, strict=True)
        }

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        results = self._module.run_method(self._name, [torch.from_numpy(feed[name]) for name in self.inputs], False)
        return {name: result.numpy() for name, result in zip(self._outputs, results, strict=True)}


@contextmanager
def _log_captured() -> Iterator[None]:
    yield


ENGINE = ExecuTorchEngine
