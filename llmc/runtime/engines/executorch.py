"""ExecuTorch's own runtime, through its Python bindings. They take and return torch tensors."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from weakref import WeakSet

import numpy as np

from llmc.bundle.manifest import GraphFile
from llmc.errors import UnsupportedError
from llmc.runtime.engines.base import Engine, LoadedGraph, Port
from llmc.runtime.engines.tables import HostTable

import_module("executorch")  # first, so that a missing extra is reported under its own name
torch: Any = import_module("torch")
# The public wrapper of this module imports ExecuTorch's whole compiler, which takes seconds.
bindings: Any = import_module("executorch.extension.pybindings._portable_lib")
import_module("executorch.kernels.quantized")

_DTYPES = {
    1: np.int8,
    2: np.int16,
    3: np.int32,
    4: np.int64,
    5: np.float16,
    6: np.float32,
}
_STANDARD_ERROR = 2
_loaded: WeakSet[object] = WeakSet()


class ExecuTorchEngine(Engine):
    _threads_chosen = False

    def devices(self) -> dict[str, str]:
        return {"cpu": "ExecuTorch's runtime"}

    def load(self, graph: GraphFile, device: str) -> LoadedGraph:
        if problem := missing_backends(self.target.settings["backends"]):
            raise UnsupportedError(f"{problem} Run the bundle with a build that has it, or export without --delegate.")
        self.choose_threads()
        entry = self.target.settings["files"][graph.file]
        data = str(self.folder / entry["data"]) if "data" in entry else None
        module = bindings._load_for_executorch(str(self.folder / graph.file), data)
        tables = [HostTable(self.folder, table) for table in entry.get("tables", ())]
        method = _Method(module, graph.method, entry["inputs"], entry["outputs"], tables)
        keep_thread_pool(method)
        return method

    def choose_threads(self) -> None:
        if not self._threads_chosen:
            _choose_threads(self.threads)
            self._threads_chosen = True


def keep_thread_pool(user: object) -> None:
    """Keeps the process's thread pool from being replaced while `user` lives."""
    _loaded.add(user)


def missing_backends(needed: Sequence[str]) -> str:
    """Returns a message that names the delegates that the installed runtime lacks, or an empty string."""
    missing = sorted(set(needed) - set(bindings._get_registered_backend_names()))
    return f"The ExecuTorch runtime installed here has no backend {', '.join(missing)}." if missing else ""


class _Method:
    def __init__(
        self, module: Any, name: str, inputs: Sequence[str], outputs: Sequence[str], tables: Sequence[HostTable] = ()
    ) -> None:
        self._tables = tables  # their rows are passed after the inputs, the first of which is the token ids
        self._module, self._name, self._outputs = module, name, outputs
        described = map(module.method_meta(name).input_tensor_meta, range(len(inputs)))
        self.inputs: Mapping[str, Port] = {
            port: Port(tuple(tensor.sizes()), np.dtype(_DTYPES[tensor.dtype()]))
            for port, tensor in zip(inputs, described, strict=True)
        }

    def run(self, feed: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        arrays = [feed[name] for name in self.inputs]
        tensors = [
            torch.from_numpy(array) for array in (*arrays, *(table.look_up(arrays[0]) for table in self._tables))
        ]
        results = self._module.run_method(self._name, tensors, clone_outputs=False)
        return {name: result.numpy() for name, result in zip(self._outputs, results, strict=True)}


def _choose_threads(wanted: int | None) -> None:
    """Resizes the process's one thread pool, unless loaded methods point into it: they would then crash."""
    with _chatter_dropped():
        present = bindings._threadpool_get_thread_count()
        # The pool's own default counts the machine's cores, even those that this process may not use.
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else present
        count = wanted or min(present, allowed)
        if count != present and not _loaded:
            bindings._unsafe_reset_threadpool(count)
            return
    if wanted and wanted != present:
        logging.getLogger("llmc").warning(
            "Another ExecuTorch session is open, so this one shares its %d thread(s) in place of %d.", present, wanted
        )


@contextmanager
def _chatter_dropped() -> Iterator[None]:
    """Silences stderr at the descriptor level, because the pool's C++ code prints CPU details when it starts."""
    kept, sink = os.dup(_STANDARD_ERROR), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, _STANDARD_ERROR)
    try:
        yield
    finally:
        os.dup2(kept, _STANDARD_ERROR)
        os.close(kept)
        os.close(sink)


ENGINE = ExecuTorchEngine
