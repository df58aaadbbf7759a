"""What Meta's quantized models compute beyond transformers' Llama: QLoRA's adapters, and SpinQuant's transform."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from torch import Tensor, nn
from torch.nn.functional import linear

from llmc.compiler.checkpoint.meta_files import MetaParams
from llmc.compiler.weights.signs import hadamard


def add_meta_layers(model: nn.Module, params: MetaParams, tensors: Collection[str]) -> None:
    """Before a download `tensors` is empty, and every linear in the layers is taken to have an adapter."""
    for path, module in list(model.named_modules()):
        if not isinstance(module, nn.Linear):
            continue
        adapted = any(f"{path}.adaptor.{side}.weight" in tensors for side in "AB") if tensors else ".layers." in path
        if params.lora_args and adapted:
            rank = params.lora_args.rank
            sizes = {"A": (module.in_features, rank), "B": (rank, module.out_features)}
            module.adaptor = nn.ModuleDict({side: nn.Linear(*size, False, "meta") for side, size in sizes.items()})
            module.register_forward_hook(partial(_adapted, params.lora_args.scale))
        if params.is_spinquant and path.endswith(".down_proj"):
            inner = 2 ** (module.in_features.bit_length() // 2)
            module.register_forward_pre_hook(partial(_rotated, hadamard(module.in_features // inner), hadamard(inner)))


def _adapted(scale: float, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + scale * module.get_submodule("adaptor.B")(module.get_submodule("adaptor.A")(inputs[0]))


def _rotated(outer: Tensor, inner: Tensor, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Applies the orthogonal Hadamard matrix as the Kronecker product of two small ones, for far fewer products."""
    (x,) = inputs
    mixed = linear(linear(x.unflatten(-1, (len(outer), len(inner))), inner).transpose(-1, -2), outer)
    gain = float(outer[0].norm() * inner[0].norm())
    return mixed.transpose(-1, -2).flatten(-2) * (1 / gain)
