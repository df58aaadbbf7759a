"""The kernels and activation format that a stage is lowered for, and the name of its file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from llmc.compiler.ir import Stage
from llmc.inputs.precision import Precision

XNNPACK = "XnnpackBackend"
TIED_FILE = "tied.ptd"  # the table that the embedding and the head both read
HOST_ROWS = "host_rows_"  # the name prefix of an input through which the runner passes a table's rows


@dataclass(frozen=True)
class Form:
    kernels: Literal["xnnpack", "portable", "delegate"]  # `delegate` is the user's partitioner
    activations: Literal["float", "dynamic int8", "static int16"]

    @classmethod
    def of(cls, precision: Precision, delegated: bool) -> Form:
        if precision.quantized and precision.activation_bits == 16:
            return cls("delegate" if delegated else "portable", "static int16")
        return cls("delegate" if delegated else "xnnpack", "dynamic int8" if precision.quantized else "float")

    @property
    def static(self) -> bool:
        return self.activations == "static int16"


def file_name(stage: Stage) -> str:
    return f"{stage.name}.pte"
