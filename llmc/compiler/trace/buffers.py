"""Gives real values to the buffers and tensor attributes of a model on the meta device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from llmc.compiler.checkpoint import StoredTensor
from llmc.errors import InputError

# The tracer needs the values of stored buffers such as masks and frequencies. Larger buffers are treated as weights.
_LARGEST_READ = 2**22


def fill_buffers(model: Any, stored: Mapping[str, StoredTensor], readable: bool, construct: Callable[[], Any]) -> None:
    """Reads persistent buffers from the checkpoint and lets the model compute the others, as `from_pretrained` does."""
    blank: dict[str, tuple[dict[str, Any], str, Tensor]] = {}
    for name, table, key, persistent in _buffers(model):
        if not (persistent and name in stored and table[key].numel() > _LARGEST_READ):
            table[key] = torch.zeros_like(table[key], device="cpu")
            blank[name] = table, key, table[key]
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    for module in model.modules():
        module._is_hf_initialized = next(module.buffers(), None) is None
    model.initialize_weights()

    for name, table, key, persistent in _buffers(model):
        if persistent and readable and name in stored and name in blank:
            table[key] = _read(stored[name], table[key])
    forgotten = [name for name, (table, key, zeros) in blank.items() if table[key] is zeros and not zeros._version]
    if forgotten := [*forgotten, *_meta_attributes(model)]:
        _take_from_constructor(model, forgotten, construct)


def unsaved_buffers(model: nn.Module, stored: Mapping[str, StoredTensor]) -> list[str]:
    return [name for name, _, _, persistent in _buffers(model) if persistent and name not in stored]


def _buffers(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str, bool]]:
    for path, module in model.named_modules():
        for key, buffer in module._buffers.items():
            if buffer is not None:
                yield f"{path}.{key}".lstrip("."), module._buffers, key, key not in module._non_persistent_buffers_set


def _meta_attributes(model: nn.Module) -> Iterator[str]:
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            if type(value) is Tensor and value.is_meta:
                yield f"{path}.{key}".lstrip(".")


def _read(tensor: StoredTensor, like: Tensor) -> Tensor:
    check_shape(tensor, tuple(like.shape))
    values = tensor.read().to(like.dtype)
    if values.isnan().any():
        raise InputError(
            f"Tensor {tensor.name} in {tensor.path.name} holds NaN. "
            "The checkpoint is damaged: download or save it again."
        )
    return values


def check_shape(tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise InputError(
            f"Tensor {tensor.name} is {list(tensor.shape)} in {tensor.path.name}, and config.json needs "
            f"{list(shape)}. Use the config that these weights were saved with."
        )


def _take_from_constructor(model: nn.Module, names: list[str], construct: Callable[[], Any]) -> None:
    """Copies these buffers from a model built on the CPU: code for transformers 4 computes them only in `__init__`."""
    from transformers.initialization import no_init_weights

    def without_storage(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(without_storage), no_init_weights():
        twin = construct()
    for name in names:
        path, _, key = name.rpartition(".")
        setattr(model.get_submodule(path), key, getattr(twin.get_submodule(path), key))
