"""Rules for rotary embeddings that are written with complex numbers: `view_as_real(view_as_complex(x) * table)`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmc.compiler.trace.symbols import Meaning, Recorder, Symbol

OTHER_ARITHMETIC = "computes with complex numbers, other than to rotate queries and keys"


@dataclass(frozen=True)
class Complex(Meaning):
    real: Tensor
    imaginary: Tensor


def _complex(recorder: Recorder, real: Tensor, imaginary: Tensor) -> Symbol:
    return Symbol(recorder, real.shape, Complex(real, imaginary), torch.complex64)


def _mul(recorder: Recorder, a: Any, b: Any) -> Symbol:
    x, table = (a, b) if isinstance(a, Symbol) else (b, a)
    if isinstance(table, Symbol) or not isinstance(table, Tensor) or not table.is_complex():
        raise recorder.refusal(OTHER_ARITHMETIC)
    real, imaginary, cos, sin = x.meaning.real, x.meaning.imaginary, table.real, table.imag
    return _complex(recorder, real * cos - imaginary * sin, imaginary * cos + real * sin)


RULES: dict[str, Callable[..., Any]] = {"view_as_complex": lambda recorder, x: _complex(recorder, *x.unbind(-1))}
COMPLEX_RULES: dict[str, Callable[..., Any]] = {
    "mul": _mul,
    "view_as_real": lambda _, x: torch.stack([x.meaning.real, x.meaning.imaginary], -1),
}
