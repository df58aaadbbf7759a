"""Drives a whole OpenVINO model through paged attention, with a KV cache that llmc allocates.

That kernel skips the masked half of a prompt's scores, and going back to an earlier position costs nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from llmc.bundle.ports import Interface
from llmc.runtime.adapters import Tensors
from llmc.runtime.arrays import Port, aligned_zeros
from llmc.runtime.engines.openvino_adapters import AdapterInputs
from llmc.runtime.engines.openvino_import import import_without_telemetry
from llmc.runtime.state.base import Resumable, check_snapshot
from llmc.shapes import MAX_DRAFT_STEP

openvino = import_without_telemetry("openvino")


def page_attention(model: Any) -> bool:
    """Rewrites a stateful model as OpenVINO GenAI does. The rewrite has no public name, so it may be missing."""
    try:
        rewrite = import_without_telemetry("openvino._offline_transformations").paged_attention_transformation
    except (ImportError, AttributeError):
        return False
    rewrite(model)
    model.validate_nodes_and_infer_types()
    return True


class _Blocks(Resumable):
    """One layer's keys or values: [blocks, heads, tokens of a block, size]."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def snapshot(self, position: int) -> np.ndarray:
        whole, rest = divmod(position, self.array.shape[2])
        blocks = self.array[: whole + bool(rest)].copy()
        blocks[whole:, :, rest:] = 0
        return blocks

    def restore(self, position: int, snapshot: np.ndarray) -> None:
        used = self.array[: -(-position // self.array.shape[2])]
        check_snapshot(snapshot, used.dtype, used.shape)
        used[:] = snapshot


class PagedModel:
    """Runs one sequence, whose KV cache is in consecutive blocks."""

    def __init__(self, compiled: Any, interface: Interface, context: int) -> None:
        self._request = compiled.create_infer_request()
        self._ports = {port.any_name: port for port in compiled.inputs}
        self._rounds_activations = compiled.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") > 0
        self._interface = interface
        self.position_offset = 0
        blocks = {}
        for name, port in self._ports.items():
            if len(port.partial_shape) == 4:  # the rewrite adds the caches, and no other input has four axes
                heads, self._block, size = (length.get_length() for length in list(port.partial_shape)[1:])
                shape = (-(-context // self._block), heads, self._block, size)
                blocks[name] = _Blocks(aligned_zeros(Port(shape, port.element_type.to_dtype())))
                self._request.set_tensor(
                    port, openvino.Tensor(blocks[name].array, openvino.Shape(shape), port.element_type)
                )
        self.states: Mapping[str, Resumable] = blocks
        self._inputs: dict[str, np.ndarray] = {}
        self._adapter = AdapterInputs(compiled, self._request, interface)

    def bind_adapter(self, tensors: Tensors) -> None:
        self._adapter.bind(tensors)

    def run(self, ids: np.ndarray, start: int, keep: int) -> np.ndarray:
        count, end = len(ids), start + len(ids)
        self._input(self._interface.name("ids"), count)[:] = ids
        self._input(self._interface.name("positions"), count)[:] = np.arange(start, end) + self.position_offset
        self._input("max_context_len")[...] = end
        if self._rounds_activations and keep == count <= MAX_DRAFT_STEP:
            # Rounding to 8 bits turns a difference in the last digit into another token. So that a draft is checked
            # by exactly a plain step's arithmetic, each token is a sequence of its own over the same blocks, and an
            # empty sequence keeps the kernel from sharing one token's sums between threads.
            self._describe([*((position, 1) for position in range(start, end)), (0, 0)])
        else:
            self._describe([(start, count)])
        for name in self._interface.find("first_kept"):
            self._input(name, 1)[0] = count - keep
        logits = self._request.infer(share_outputs=True)[0]
        return logits.reshape(-1, logits.shape[-1])[-keep:]

    def _describe(self, sequences: list[tuple[int, int]]) -> None:
        """Describes the step to the kernel. Each sequence is a count of cached tokens and a count of new ones."""
        cached, new = zip(*sequences, strict=True)
        blocks = [-(-sum(lengths) // self._block) for lengths in sequences]
        self._input("past_lens", len(cached))[:] = cached
        self._input("subsequence_begins", len(new) + 1)[:] = [0, *accumulate(new)]
        self._input("block_indices", sum(blocks))[:] = np.concatenate([np.arange(count) for count in blocks])
        self._input("block_indices_begins", len(blocks) + 1)[:] = [0, *accumulate(blocks)]

    def _input(self, name: str, *shape: int) -> np.ndarray:
        """Returns an input's array, which is bound again only when its size changes."""
        if name not in self._inputs or self._inputs[name].shape != shape:
            tensor = openvino.Tensor(self._ports[name].element_type, openvino.Shape(shape))
            self._request.set_tensor(self._ports[name], tensor)
            self._inputs[name] = tensor.data
        return self._inputs[name]
