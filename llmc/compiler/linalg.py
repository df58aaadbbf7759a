"""Matrix products on the fastest available kernel."""

import os

import torch
from torch import Tensor

# torch.matmul goes to MKL, which takes a slow path on AMD processors; oneDNN is at full speed on both vendors'.
_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_WORTH_DISPATCH = 2**24
_PACKED_FOR_ROWS = 1024
_MOST_PACKED = 2**22  # elements: packing holds a matrix twice, and large ones gain little

# oneDNN, and torch's wrapper around it, keep 0.6 MiB for each matrix shape that they have seen, up to 1,024 of them.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "24")
os.environ.setdefault("LRU_CACHE_CAPACITY", "24")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T`, computed in float32 unless the weight went through `for_rough_products`."""
    if x.requires_grad:
        return _FrozenLinear.apply(x, weight)
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x.to(weight.dtype), weight, None, "none", [], "").float()
    if weight.dtype == torch.bfloat16:
        return (x.bfloat16() @ weight.T).float()
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) >= _WORTH_DISPATCH:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T


def rough_dtype(device: torch.device | str) -> torch.dtype:
    """Returns bfloat16 if the CPU has instructions for it, which more than double the speed, else float32."""
    native = _ONEDNN and torch.device(device).type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    # oneDNN may be held to older instructions than the processor has, by ONEDNN_MAX_CPU_ISA.
    return torch.bfloat16 if native and torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32


def for_rough_products(matrix: Tensor) -> Tensor:
    """Returns the matrix in `rough_dtype`, for products where a 0.3% error is negligible beside 4-bit rounding."""
    return matrix.to(rough_dtype(matrix.device), memory_format=torch.contiguous_format).contiguous()


def for_repeated_products(matrix: Tensor) -> Tensor:
    """Returns `for_rough_products(matrix)`, prepacked for oneDNN where that helps. Only `linear` can read it."""
    matrix = for_rough_products(matrix)
    packs = _ONEDNN and matrix.is_cpu and matrix.numel() <= _MOST_PACKED
    return torch.ops.mkldnn._reorder_linear_weight(matrix, _PACKED_FOR_ROWS) if packs else matrix


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b.T)


class _FrozenLinear(torch.autograd.Function):
    """`linear`, with a gradient for its input only."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight  # type: ignore[attr-defined]
        return linear(x.detach(), weight)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, *gradients: Tensor) -> tuple[Tensor, None]:
        return matmul(gradients[0], ctx.weight), None  # type: ignore[attr-defined]
