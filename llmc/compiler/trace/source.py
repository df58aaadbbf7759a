"""The transformers model of a checkpoint, with no storage behind its parameters."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from llmc.compiler.checkpoint import Checkpoint, StoredTensor
from llmc.compiler.weights import StoredWeight, Weight
from llmc.errors import Error, InputError, UnsupportedError


@contextmanager
def quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


class SourceNetwork:
    """Builds the model on the meta device, and maps each of its parameters to a tensor of the checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, file_digest: Callable[[Path], str], trust_remote_code: bool = False
    ) -> None:
        self.checkpoint = checkpoint
        self.trust_remote_code = trust_remote_code
        self._file_digest = file_digest
        self._weights: dict[str, Weight] = {}
        with quiet_transformers():
            self.config = self._load_config()

    @property
    def model_type(self) -> str:
        return str(self.config.model_type)

    @property
    def trained_positions(self) -> int | None:
        positions = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return positions if isinstance(positions, int) and positions > 0 else None

    def build(self, attention: str) -> nn.Module:
        """A float32 model whose parameters are on the meta device and whose computed buffers are real."""
        from transformers import AutoModelForCausalLM

        with quiet_transformers(), self.as_unsupported("build"):
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(
                    copy.deepcopy(self.config),
                    attn_implementation=attention,
                    dtype=torch.float32,
                    trust_remote_code=self.trust_remote_code,
                )
            self._compute_buffers(model)
        return model.eval().requires_grad_(False)

    def weights(self, model: nn.Module) -> dict[str, Weight]:
        """By name, for every parameter and stored buffer that resolves. Tied parameters get one object."""
        stored = self._by_parameter_name(model)
        aliases: dict[int, list[str]] = {}
        state = model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            if tensor.is_meta:
                aliases.setdefault(id(tensor), []).append(name)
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
                    self._weights[source] = self._weight(source, tuple(state[name].shape), stored.get(source))
                self._weights[name] = self._weights[source]
        return self._weights

    def _weight(self, name: str, shape: tuple[int, ...], tensor: StoredTensor | None) -> Weight:
        if tensor is not None and tuple(tensor.shape) != shape:
            raise InputError(
                f"Tensor {tensor.name} is {list(tensor.shape)} in {tensor.path.name}, and config.json needs "
                f"{list(shape)}. Use the config that these weights were saved with."
            )
        if tensor is not None and not (tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1) and len(shape) > 1:
            raise UnsupportedError(f"Tensor {tensor.name} is already quantized ({tensor.dtype}). Use a float model.")
        return StoredWeight(name, shape, tensor, self._file_digest)

    def _by_parameter_name(self, model: Any) -> dict[str, StoredTensor]:
        """Applies the renamings that transformers applies when it loads: prefixes, and older spellings."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        state = model.state_dict()
        renamings = [item for item in get_model_conversion_mapping(model) if isinstance(item, WeightRenaming)]
        tensors = self.checkpoint.tensors
        renamed = {
            rename_source_key(name, renamings, [], model.base_model_prefix, state)[0]: tensor
            for name, tensor in tensors.items()
            if name not in state
        }
        return renamed | {name: tensor for name, tensor in tensors.items() if name in state}

    def _compute_buffers(self, model: Any) -> None:
        """As `from_pretrained` does: buffers that no file holds are allocated, then filled by the model's own rule."""
        stored = self._by_parameter_name(model)
        for name, buffer in model.named_buffers(remove_duplicate=False):
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            if name not in stored or attribute in module._non_persistent_buffers_set:
                module._buffers[attribute] = torch.zeros_like(buffer, device="cpu")
        for parameter in model.parameters():
            parameter._is_hf_initialized = True
        for module in model.modules():
            module._is_hf_initialized = next(module.buffers(), None) is None
        model.initialize_weights()

    def _load_config(self) -> Any:
        from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, __version__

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
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not (has_code and self.trust_remote_code):
            raise UnsupportedError(f"A {model_type} model is not a causal language model, and llmc exports only those.")
        if getattr(config, "is_encoder_decoder", False):
            raise UnsupportedError(f"This {model_type} model has an encoder, and llmc exports decoder-only models.")
        return config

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


def _first_lines(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") + "."


def _same_values(a: StoredTensor, b: StoredTensor) -> bool:
    if tuple(a.shape) != tuple(b.shape):
        return False
    rows = a.shape[0] if a.shape else 1
    tiles = [(start, min(start + 512, rows)) for start in range(0, rows, 512)]
    return all(torch.equal(a.read(*tile).float(), b.read(*tile).float()) for tile in tiles)
