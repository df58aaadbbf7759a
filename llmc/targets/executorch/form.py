"""What a stage is lowered for, and the names of its file, inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from llmc.compiler.ir import Stage
from llmc.inputs.precision import Precision

XNNPACK = "XnnpackBackend"
TIED_FILE = "tied.ptd"  # the table that the embedding and the head both read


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


def mask_name(window: int) -> str:
    return f"mask_{window}" if window else "mask"


def input_names(stage: Stage) -> list[str]:
    graph = stage.graph
    windows = sorted({node.attrs["window"] for node in graph.find("attention")})
    return [
        "hidden" if graph.input.shape else "ids",
        *(["positions"] if any(node.op in ("rope", "position") for node in graph) else []),
        *map(mask_name, windows),
        *_cache_names(stage, "past"),
    ]


def output_names(stage: Stage) -> list[str]:
    return ["logits" if stage.role == "head" else "hidden", *_cache_names(stage, "new")]


def _cache_names(stage: Stage, prefix: str) -> list[str]:
    slots = [node.attrs["slot"] for node in stage.graph.find("attention")]
    return [f"{prefix}_{role}_{slot}" for slot in slots for role in ("key", "value")]
