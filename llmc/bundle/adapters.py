"""The manifest's record of an adapter, and the names under which graphs and files hold its factors."""

from __future__ import annotations

from dataclasses import dataclass

_STOCK_PREFIX = "base_model.model."  # OpenVINO GenAI ignores tensors without it


@dataclass(frozen=True)
class AdapterEntry:
    name: str  # for a merged adapter, that of its folder
    merged: bool  # it is part of the weights, rather than chosen at run time
    files: dict[str, str]  # the source folder's: name -> SHA-256
    ranks: list[int]  # those that occur
    modules: list[str]  # the last parts of the adapted modules' paths
    matrices: int
    parameters: int


def factor_ports(update: str) -> tuple[str, str]:
    """Returns the input names of one matrix's factors, [rank, inputs] and [rank, outputs]."""
    return f"{update}.lora_A", f"{update}.lora_B"


def matmul_label(update: str) -> str:
    """Returns the name of an adapted MatMul for OpenVINO GenAI, which takes any name that contains a tensor's.

    Without the brackets, the factors of `mlp.gate` would be applied to `mlp.gate_proj` too.
    """
    return f"[{update}]"


def stock_tensors(update: str) -> tuple[str, str]:
    """Returns the names of the factors [rank, inputs] and [outputs, rank] in a file for OpenVINO GenAI."""
    stem = _STOCK_PREFIX + matmul_label(update)
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"
