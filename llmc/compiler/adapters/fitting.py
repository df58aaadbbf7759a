"""Matches an adapter's tensors to a model's matrices, and refuses one that was made for another model."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from llmc.compiler.adapters.folder import AdapterFolder
from llmc.compiler.checkpoint import Checkpoint, StoredTensor
from llmc.compiler.trace import SourceNetwork
from llmc.compiler.trace.naming import locate
from llmc.compiler.trace.source import holds_transpose, quiet_transformers
from llmc.compiler.weights import AdaptedWeight, Factors, MappedWeight, StoredWeight, Weight
from llmc.errors import InputError, UnsupportedError

log = logging.getLogger("llmc")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BFLOAT16_STEP = 2**-7  # a saved copy may have another float type than the checkpoint


@dataclass(frozen=True)
class AdaptedMatrix:
    base: Weight  # the module's parameter
    factors: Factors  # of the change to the module's map from inputs to outputs
    transposed: bool  # the parameter is [inputs, outputs], as in an embedding or GPT-2's Conv1D

    def merged_into(self, parameter: Weight) -> Weight:
        return AdaptedWeight(parameter, [(0, self.factors.transposed() if self.transposed else self.factors)])


@dataclass(frozen=True)
class Adapter:
    folder: AdapterFolder
    matrices: Mapping[str, AdaptedMatrix]  # by the module's path in the model
    copies: Mapping[Weight, Weight]  # each whole parameter that the file holds -> the model's own

    def merged_into(self, source: SourceNetwork) -> SourceNetwork:
        """Returns the network that peft runs with this adapter. A tied embedding and head part if one is adapted."""
        return source.with_changes({f"{module}.weight": item.merged_into for module, item in self.matrices.items()})

    def check_copies(self) -> None:
        """Reads the saved parameters, and refuses the adapter if one of them was trained."""
        for saved, own in self.copies.items():
            # With a merged adapter, the copy may be of the matrix before the merge.
            if not (_is_copy(saved, own) or (isinstance(own, AdaptedWeight) and _is_copy(saved, own.base))):
                raise _saved_module(self.folder, saved.name)

    def check_base_name(self, checkpoint: Checkpoint) -> None:
        """Refuses an adapter that names another hub model. A folder's name says less, so that gets a warning."""
        named = self.folder.settings.base_model_name_or_path or ""
        if not named or re.split(r"[/\\]", named.rstrip("/\\"))[-1].lower() == Path(checkpoint.name).name.lower():
            return
        problem = f"{self.folder} was trained on {named}, and the model is {checkpoint.name}"
        if checkpoint.revision and _HUB_ID.fullmatch(named):
            raise InputError(
                f"{problem}. Export that model. If both have the same weights, set base_model_name_or_path in "
                f"adapter_config.json to {checkpoint.name}."
            )
        if not checkpoint.revision or checkpoint.revision not in named:  # a path into the hub's cache has the commit
            log.warning("%s. Unless both have the same weights, expect poor replies.", problem)


def fit_adapter(folder: AdapterFolder, source: SourceNetwork, file_digest: Callable[[Path], str]) -> Adapter:
    """Returns the adapter as lazy changes to the model's parameters. No weight is read."""
    model = source.build("eager")
    parameters = source.weights(model)

    def lazy(tensor: StoredTensor) -> Weight:
        return StoredWeight(tensor.name, tensor.shape, tensor, file_digest)

    def parameter_names(tensors: Mapping[str, StoredTensor]) -> dict[StoredTensor, str]:
        """An adapter from an older transformers has the older names, so it is renamed as a checkpoint is."""
        with quiet_transformers():
            return {tensor: name for name, tensor in locate(model, tensors)[0].items() if name in parameters}

    def other_model(problem: str) -> InputError:
        base = folder.settings.base_model_name_or_path or "the one that it was trained on"
        return InputError(f"{folder} is for another model than {source.checkpoint.name}: {problem}. Export {base}.")

    names = parameter_names({f"{module}.weight": pair.down for module, pair in folder.factors.items()})
    matrices = {}
    for module, (down, up) in folder.factors.items():
        if down not in names and ".experts" in module:
            raise UnsupportedError(
                f"{folder} adapts {module}, and llmc applies no LoRA to experts. "
                "Merge it with peft's merge_and_unload(), and export the saved model."
            )
        if down not in names:
            raise other_model(f"it adapts {module}, and the model has no such matrix")
        path, base = names[down].removesuffix(".weight"), parameters[names[down]]
        transposed = isinstance(model.get_submodule(path), nn.Embedding) or holds_transpose(model, names[down])
        shape = (down.shape[1], up.shape[0]) if transposed else (up.shape[0], down.shape[1])
        if shape != base.shape:
            raise other_model(f"its {module} is {list(shape)}, and the model's is {list(base.shape)}")
        scaled = MappedWeight(partial(torch.mul, other=folder.settings.scale(module)), lazy(up))
        matrices[path] = AdaptedMatrix(base, Factors(lazy(down), scaled), transposed)
    if missing := _missing_layer(folder, matrices, parameters):
        raise other_model(f"its target_modules include {missing}, and it has no factors for that")
    _check_tying(folder, matrices, parameters)
    names = parameter_names(folder.others)
    for tensor in folder.others.values():
        if tensor not in names or parameters[names[tensor]].shape != tensor.shape:
            raise _saved_module(folder, tensor.name)
    return Adapter(folder, matrices, {lazy(tensor): parameters[name] for tensor, name in names.items()})


def _is_copy(saved: Weight, own: Weight) -> bool:
    pairs = ((saved.read_rows(*tile), own.read_rows(*tile)) for tile in saved.tiles())
    return all(torch.allclose(*pair, rtol=_BFLOAT16_STEP, atol=1e-6) for pair in pairs)


def _missing_layer(
    folder: AdapterFolder, matrices: Mapping[str, AdaptedMatrix], parameters: Mapping[str, Weight]
) -> str | None:
    """Returns a module that the adapter should have, and has in other layers, as if made for a shallower model."""
    without_numbers = partial(re.sub, r"\.\d+\.", ".")
    kinds = set(map(without_numbers, matrices))
    modules = (name.removesuffix(".weight") for name in parameters)
    lacking = (module for module in modules if module not in matrices and without_numbers(module) in kinds)
    return next(filter(folder.settings.must_adapt, lacking), None)


def _check_tying(
    folder: AdapterFolder, matrices: Mapping[str, AdaptedMatrix], parameters: Mapping[str, Weight]
) -> None:
    for module, matrix in matrices.items() if folder.settings.ensure_weight_tying else ():
        if list(parameters.values()).count(matrix.base) > 1:
            raise UnsupportedError(
                f"{folder} shares its factors for {module} with a tied matrix (ensure_weight_tying), which llmc "
                "cannot apply. Merge it with peft's merge_and_unload(), and export the saved model."
            )


def _saved_module(folder: AdapterFolder, tensor: str) -> UnsupportedError:
    return UnsupportedError(
        f"{folder} holds {tensor}, which is neither a LoRA factor nor the model's own tensor, and llmc applies no "
        "saved modules. Check the base model, or merge the adapter with peft's merge_and_unload() and export that."
    )
