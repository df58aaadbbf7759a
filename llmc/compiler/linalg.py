"""Matrix products on the fastest float32 kernel at hand."""

import torch
from torch import Tensor

# torch.matmul goes to MKL, which takes a slow path on AMD processors; oneDNN is at full speed on both vendors'.
_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_WORTH_DISPATCH = 2**24


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`"""
    if x.requires_grad:
        return _FrozenLinear.apply(x, weight)
    if _ONEDNN and x.is_cpu and x.dtype == torch.float32 and x.numel() * len(weight) >= _WORTH_DISPATCH:
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return x @ weight.T


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return linear(a, b.T)


class _FrozenLinear(torch.autograd.Function):
    """`linear`, differentiable in its input alone."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight  # type: ignore[attr-defined]
        return linear(x.detach(), weight)

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, *gradients: Tensor) -> tuple[Tensor, None]:
        return matmul(gradients[0], ctx.weight), None  # type: ignore[attr-defined]
