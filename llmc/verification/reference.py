"""The transformers model itself, in float32, with each matrix read from disk in tiles as the model uses it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from llmc.compiler import linalg
from llmc.compiler.progress import Advance
from llmc.compiler.trace.source import SourceNetwork, quiet_transformers
from llmc.compiler.weights import Weight
from llmc.errors import UnsupportedError
from llmc.verification.plain_decoding import plain_values

TILE_ELEMENTS = 2**21

aten = torch.ops.aten


@dataclass(frozen=True)
class States:
    final: Tensor  # [tokens, width]: the head's input, with the sequences concatenated
    layers: dict[int, Tensor]  # each layer's output for the first tokens of the first sequence


class _Streamed(Tensor):
    """Stands in for a parameter. It has no storage, and hands every operation on it to `apply`."""

    weight: Weight
    apply: Callable[..., Any]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[_Streamed], weight: Weight, apply: Callable[..., Any]) -> _Streamed:
        tensor = Tensor._make_wrapper_subclass(cls, weight.shape, dtype=torch.float32)
        tensor.weight, tensor.apply = weight, apply
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        found: list[_Streamed] = []
        tree_map_only(cls, found.append, (args, kwargs))
        return found[0].apply(func, args, kwargs or {})


class _WithoutBfloat16(TorchFunctionMode):
    """Casts `Tensor.bfloat16()` results straight back to float32, so that later arithmetic is not rounded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.float() if func is Tensor.bfloat16 else result


class _HeadReached(Exception):
    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class Reference:
    """The streamed transformers model. `run` stops at the head, and `logits` computes any block from there."""

    def __init__(self, source: SourceNetwork) -> None:
        self._source = source
        model: Any = source.build("eager")
        self._model = model
        self._block: tuple[Tensor, int, int] | None = None  # set while `logits` runs
        self._skipped: dict[str, Any] = {}
        self._on_layer: Callable[[int, Tensor], None] = lambda index, hidden: None
        weights = source.decoded_by(plain_values).weights(model)
        modules = dict(model.named_modules(remove_duplicate=False))
        head = model.get_output_embeddings() or model.get_input_embeddings()
        self._head = next(weights[f"{path}.weight"] for path, module in modules.items() if module is head)
        self.vocabulary, self.layer_count = self._head.rows, 0
        for path, module in modules.items():
            self._attach(path, module, weights)
            *parents, last = path.split(".")
            listed = last.isdigit() and not any(part.isdigit() for part in parents)
            # Skip list entries that are not layers: rotary embeddings, and plain projections as in Gemma 3n.
            if listed and any("." in name for name, _ in module.named_parameters()):
                module.forward = partial(self._run_layer, path, module.forward)
                self.layer_count += 1

    def run(self, ids: Tensor, kept_tokens: int = 0, advance: Advance = lambda _: None) -> States:
        """Runs `ids` [sequences, tokens] up to the head, reading each weight once. `advance` counts layers."""
        layers: dict[int, Tensor] = {}

        def on_layer(index: int, hidden: Tensor) -> None:
            if kept_tokens and hidden.ndim == 3:  # Gemma 3n passes several streams on, and none is the hidden state
                layers[index] = hidden[0, :kept_tokens].clone()
            advance(1)

        self._on_layer = on_layer
        outcome = self._forward(ids)
        if not isinstance(outcome, _HeadReached):
            raise UnsupportedError(
                f"This {self._source.model_type} model's head is not a plain linear layer, so llmc cannot stream "
                "it for the comparison. Export with --no-verify."
            )
        return States(outcome.hidden.flatten(0, -2), layers)

    def logits(self, final: Tensor, start: int, stop: int) -> Tensor:
        """Returns the logits in columns `start` to `stop` for these rows of `States.final`.

        The model runs on a dummy token with its layers skipped and `final` substituted at the head, so that its own
        code applies any logit scale or soft cap.
        """
        self._block = (final, start, stop)
        try:
            return self._forward(torch.zeros(1, 1, dtype=torch.int64)).logits[0]
        finally:
            self._block = None

    def _forward(self, ids: Tensor) -> Any:
        # In inference mode, `linear` and `embedding` reach `_apply` whole.
        precision = _WithoutBfloat16() if self._source.drops_bfloat16 else nullcontext()
        with torch.inference_mode(), quiet_transformers(), self._source.as_unsupported("run"), precision:
            try:
                return self._model(input_ids=ids, use_cache=False)
            except _HeadReached as reached:
                return reached.with_traceback(None)

    def _attach(self, path: str, module: nn.Module, weights: dict[str, Weight]) -> None:
        tables: list[dict[str, Any]] = [module._parameters, module._buffers]
        for table in tables:
            for name, tensor in table.items():
                weight = weights.get(f"{path}.{name}".lstrip("."))
                if weight is not None and tensor is not None and tensor.is_meta:
                    with torch.inference_mode():
                        matrix = tensor.ndim >= 2
                        table[name] = _Streamed(weight, self._apply) if matrix else weight.read().view(tensor.shape)

    def _run_layer(self, path: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._block is not None:
            if path not in self._skipped:
                self._skipped[path] = forward(*args, **kwargs)  # only to get the result's structure; no matrix is read
            return self._skipped[path]
        result = forward(*args, **kwargs)
        self._on_layer(int(path.rpartition(".")[2]), result if isinstance(result, Tensor) else result[0])
        return result

    def _apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.to.dtype and args[1] == torch.float32:
            return args[0]
        if func is aten.embedding.default and isinstance(args[0], _Streamed):
            return _look_up(args[0].weight, args[1])
        if func is aten.select.int and args[1] == 0:  # one expert, or a row such as the padding token's
            return _look_up(args[0].weight, torch.tensor(args[2] % args[0].weight.rows))
        if func is aten.linear.default and isinstance(args[1], _Streamed):
            return self._linear(args[0], args[1].weight, *args[2:], **kwargs)
        if func is aten.addmm.default and isinstance(args[2], _Streamed) and not kwargs:
            return args[0] + self._transposed_linear(args[1], args[2].weight)
        args, kwargs = tree_map_only(_Streamed, lambda tensor: tensor.weight.read(), (args, kwargs))
        return func(*args, **kwargs)

    def _linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        start, stop = 0, weight.rows
        if weight is self._head:
            if self._block is None:
                raise _HeadReached(x)
            final, start, stop = self._block
            x = final[None]
        elif self._block is not None:
            return x.new_zeros(*x.shape[:-1], weight.rows)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        y = torch.empty(len(rows), stop - start)
        step = max(1, TILE_ELEMENTS // weight.shape[1])
        for first in range(start, stop, step):
            last = min(first + step, stop)
            y[:, first - start : last - start] = linalg.linear(rows, weight.read_rows(first, last))
        if bias is not None:
            y += bias[start:stop]
        return y.view(*x.shape[:-1], -1)

    def _transposed_linear(self, x: Tensor, weight: Weight) -> Tensor:
        """Multiplies by a weight in GPT-2's Conv1D layout, [inputs, outputs]."""
        y = torch.zeros(len(x), weight.shape[1])
        if self._block is None:
            for start, stop in weight.tiles(max(1, TILE_ELEMENTS // weight.shape[1])):
                y += linalg.matmul(x[:, start:stop].contiguous(), weight.read_rows(start, stop))
        return y


def _look_up(table: Weight, ids: Tensor) -> Tensor:
    distinct, places = ids.unique(return_inverse=True)
    return torch.cat([table.read_rows(row, row + 1) for row in distinct.tolist()])[places]
