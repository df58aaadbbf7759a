"""The precisions that a model can be exported in."""

from __future__ import annotations

import re
from enum import StrEnum

from llmc.errors import InputError


class Precision(StrEnum):
    A16W4 = "A16W4"
    A16W8 = "A16W8"
    A8W4 = "A8W4"
    A8W8 = "A8W8"
    FP16 = "FP16"
    FP32 = "FP32"

    @property
    def quantized(self) -> bool:
        return self.startswith("A")

    @property
    def weight_bits(self) -> int:
        return int(self.partition("W")[2] if self.quantized else self[2:])

    @property
    def activation_bits(self) -> int:
        return int(self[1:].partition("W")[0] if self.quantized else self[2:])

    @classmethod
    def parse(cls, text: str) -> Precision:
        """Return the precision named by `text`, in any case. Aliases include `int4`, `float16` and `W4A16`."""
        name = re.sub(r"[\s_-]", "", str(text)).upper()
        name = re.sub(r"^(W\d+)(A\d+)$", r"\2\1", name)
        try:
            return cls(_ALIASES.get(name, name))
        except ValueError:
            raise InputError(
                f"{text!r} is not a precision. Choose A16W4 (int4), A16W8 (int8), A8W4, A8W8, FP16 or FP32."
            ) from None


_ALIASES = {
    "INT4": "A16W4",
    "INT8": "A16W8",
    "A16W16": "FP16",
    "F16": "FP16",
    "FLOAT16": "FP16",
    "A32W32": "FP32",
    "F32": "FP32",
    "FLOAT32": "FP32",
}
