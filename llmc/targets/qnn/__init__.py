"""Qualcomm's Hexagon NPU: integer ONNX graphs, and the context binaries that Qualcomm's compiler makes of them."""

from typing import Any


def __getattr__(name: str) -> Any:
    # A worker imports `compiler` through this package, and should not pay for torch.
    if name != "TARGET":
        raise AttributeError(name)
    from llmc.targets.qnn.target import QnnTarget

    return QnnTarget
