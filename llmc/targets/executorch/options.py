"""The options that the `executorch` target adds. This module imports nothing heavy."""

from __future__ import annotations

from llmc.inputs import values
from llmc.inputs.target_options import Option

DELEGATE = Option(
    "delegate",
    "Your own ExecuTorch delegate: module:function or file.py:function.",
    values.code_reference,
    metavar="CODE",
)
OPTIONS = (DELEGATE,)
