"""The options that the `qnn` target adds. This module imports nothing heavy."""

from llmc.inputs.target_options import Option

SHARE_WEIGHTS = Option(
    "share_weights",
    "One NPU binary for all shapes, or a self-contained one for each. [default: shared]",
    bool,
    default=True,
    only_warns=True,
)
OPTIONS = (SHARE_WEIGHTS,)
