"""Builds a checkpoint's transformers model on the meta device, and finds its weights in the files."""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from llmc.compiler.checkpoint import Checkpoint, StoredTensor
from llmc.compiler.checkpoint.quantized import PackedTensor
from llmc.compiler.trace.buffers import check_shape, fill_buffers, unsaved_buffers
from llmc.compiler.trace.meta_layers import add_meta_layers
from llmc.compiler.trace.naming import locate
from llmc.compiler.weights import StoredWeight, TransposedWeight, Weight
from llmc.compiler.weights.imported import Decoder, PackedWeight
from llmc.errors import Error, InputError, UnsupportedError

log = logging.getLogger("llmc")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging as its_logging

    verbosity = its_logging.get_verbosity()
    its_logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        its_logging.set_verbosity(verbosity)


class SourceNetwork:
    """Builds the model on the meta device, and maps each of its parameters to a tensor of the checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, file_digest: Callable[[Path], str], trust_remote_code: bool = False
    ) -> None:
        self.checkpoint = checkpoint
        self.trust_remote_code = trust_remote_code
        self.drops_bfloat16 = False  # set by `trace` if its program leaves out the model's rounding of ALiBi
        self._file_digest = file_digest
        self._weights: dict[str, Weight] = {}
        self._decoder: Decoder | None = None
        self._changes: list[tuple[str, Callable[[Weight], Weight]]] = []
        with quiet_transformers():
            self.config, self.auto_class = self._load_config()

    @property
    def model_type(self) -> str:
        return str(self.config.model_type)

    @property
    def trained_positions(self) -> int | None:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return positions if isinstance(positions, int) and positions > 0 else None

    def build(self, attention: str) -> nn.Module:
        """Returns a float32 model whose parameters are on the meta device and whose computed buffers are real."""

        def construct() -> Any:
            options = {"attn_implementation": attention, "trust_remote_code": self.trust_remote_code}
            options["experts_implementation"] = "eager"  # it reads one expert at a time
            return self.auto_class.from_config(copy.deepcopy(self.config), dtype=torch.float32, **options)

        with quiet_transformers(), self.as_unsupported("build"), torch.inference_mode(False):
            with torch.device("meta"):
                model = construct()
            if self.checkpoint.meta_params:
                add_meta_layers(model, self.checkpoint.meta_params, self.checkpoint.tensors)
            _drop_initial_values(model)
            stored = locate(model, self.checkpoint.tensors)[0]
            fill_buffers(model, stored, not self.checkpoint.download_bytes, construct)
        return model.eval().requires_grad_(False)

    def weights(self, model: nn.Module) -> dict[str, Weight]:
        """Returns a lazy weight for each parameter that the checkpoint holds, by name. Tied ones share an object."""
        if not self._weights:
            with quiet_transformers(), self.as_unsupported("load"):
                self._resolve(model)
            for name, change in self._changes:
                self._weights[name] = change(self._weights[name])
        return self._weights

    def with_changes(self, changes: Mapping[str, Callable[[Weight], Weight]]) -> SourceNetwork:
        """Returns the same network, with a function applied to each of the named parameters."""
        twin = copy.copy(self)
        twin._weights, twin._changes = {}, [*self._changes, *changes.items()]
        return twin

    def decoded_by(self, decoder: Decoder) -> SourceNetwork:
        """Returns the same network, with another function that decodes a quantized checkpoint's matrices."""
        if self.checkpoint.scheme is None:
            return self
        twin = copy.copy(self)
        twin._weights, twin._decoder = {}, decoder
        return twin

    def why_missing(self, name: str) -> InputError:
        return InputError(
            f"Tensor {name} is missing from the weights of {self.checkpoint.name}. "
            "Check that the download is complete and that config.json belongs to these weights."
        )

    def _resolve(self, model: nn.Module) -> None:
        stored, conversions = locate(model, self.checkpoint.tensors)
        if self.checkpoint.tensors and (unsaved := unsaved_buffers(model, stored)):
            log.warning("The weights lack the buffer %s. As transformers does, llmc uses its default.", unsaved[0])
        aliases: dict[int, list[str]] = {}
        state = model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            if tensor.is_meta:
                aliases.setdefault(id(tensor), []).append(name)
        for name, conversion in conversions.items():
            converted = conversion.run(name, model, lambda tensor: self._weight(tensor.name, tensor.shape, tensor))
            for target in converted.keys() & state.keys():
                if converted[target].shape != (tuple(state[target].shape) or (1,)):
                    raise InputError(
                        f"Tensor {conversion.sources[0][1].name} does not give {target} the shape that config.json "
                        f"needs, {list(state[target].shape)}. Use the config that these weights were saved with."
                    )
                self._weights[target] = converted[target]
        for names in aliases.values():
            present = [name for name in names if name in stored]
            if self.checkpoint.tensors and not present:
                continue
            shared = (present or names)[0]
            for name in names:
                # transformers leaves a head untied, whatever the config says, when the files hold two different ones.
                both = name in present and name != shared and not self.checkpoint.download_bytes
                own = both and not _same_values(stored[name], stored[shared])
                source = name if own else shared
                if source not in self._weights:
                    shape, tensor = tuple(state[name].shape), stored.get(source)
                    if isinstance(tensor, PackedTensor) and holds_transpose(model, source):
                        self._weights[source] = TransposedWeight(self._weight(source, shape[::-1], tensor))
                    else:
                        self._weights[source] = self._weight(source, shape, tensor)
                self._weights[name] = self._weights[source]

    def _weight(self, name: str, shape: tuple[int, ...], tensor: StoredTensor | None) -> Weight:
        if tensor is not None:
            check_shape(tensor, shape)
        if isinstance(tensor, PackedTensor):
            return PackedWeight(name, tensor, self._file_digest, self._decoder)
        if tensor is not None and not (tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1) and len(shape) > 1:
            raise UnsupportedError(
                f"Tensor {tensor.name} is quantized ({tensor.dtype}), and config.json does not say how. "
                "Restore its quantization_config, or export the float model."
            )
        return StoredWeight(name, shape, tensor, self._file_digest)

    def _load_config(self) -> tuple[Any, Any]:
        """Returns the config, and the class that builds a model from it."""
        import transformers
        from transformers import CONFIG_MAPPING, AutoConfig, __version__

        if self.checkpoint.meta_params:
            return AutoConfig.for_model(**copy.deepcopy(self.checkpoint.config)), transformers.AutoModelForCausalLM
        model_type = self.checkpoint.config.get("model_type")
        has_code = "AutoModelForCausalLM" in (self.checkpoint.config.get("auto_map") or {})
        known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
        if not known and not (has_code and self.trust_remote_code):
            remedy = "It needs the checkpoint's own code: read that, then pass --trust-remote-code."
            raise UnsupportedError(
                f"transformers {__version__} knows no model type {model_type!r}. "
                + (remedy if has_code else "Check model_type in config.json, or upgrade transformers.")
            )
        try:
            config = AutoConfig.from_pretrained(self.checkpoint.folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:
            raise InputError(f"transformers rejects config.json: {_first_lines(error)} Correct that file.") from error
        if getattr(config, "is_encoder_decoder", False):
            raise UnsupportedError(f"This {model_type} model has an encoder, and llmc exports decoder-only models.")
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or (has_code and self.trust_remote_code):
            return config, transformers.AutoModelForCausalLM
        if (
            type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        ):  # with text-only input, it runs just its language model
            return config, transformers.AutoModelForImageTextToText
        raise UnsupportedError(f"A {model_type} model is not a causal language model, and llmc exports only those.")

    @contextmanager
    def as_unsupported(self, action: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise UnsupportedError(
                f"llmc cannot {action} this {self.model_type} model: {type(error).__name__}: {_first_lines(error)} "
                "Check config.json, and see docs/models.md for the families that work."
            ) from error


def _drop_initial_values(model: nn.Module) -> None:
    """Moves to the meta device any parameter that a factory such as `torch.normal` created with real storage."""
    twins: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None and not parameter.is_meta:
                twin = nn.Parameter(parameter.to("meta"), requires_grad=False)
                module._parameters[name] = twins.setdefault(parameter, twin)


def holds_transpose(model: nn.Module, parameter: str) -> bool:
    """Returns whether it belongs to GPT-2's Conv1D, which quantizers replace with a linear layer."""
    from transformers.pytorch_utils import Conv1D

    return isinstance(model.get_submodule(parameter.rpartition(".")[0]), Conv1D)


def _first_lines(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") + "."


def _same_values(a: StoredTensor, b: StoredTensor) -> bool:
    if tuple(a.shape) != tuple(b.shape):
        return False
    rows = a.shape[0] if a.shape else 1
    tiles = [(start, min(start + 512, rows)) for start in range(0, rows, 512)]
    return all(torch.equal(a.read(*tile).float(), b.read(*tile).float()) for tile in tiles)
