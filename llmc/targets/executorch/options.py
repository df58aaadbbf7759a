"""The options that the `executorch` target adds. This module imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llmc.errors import InputError
from llmc.inputs import values
from llmc.inputs.target_options import Catalog, Option

if TYPE_CHECKING:
    from llmc.inputs.options import ExportOptions


def _check_target(options: ExportOptions) -> None:
    if set(options.targets).isdisjoint(Catalog(options.targets).owners(DELEGATE)):
        raise InputError("A delegate is for ExecuTorch. Add -t executorch, or remove the delegate.")


DELEGATE = Option(
    "delegate",
    "Your own ExecuTorch delegate: module:function or file.py:function.",
    values.code_reference,
    metavar="CODE",
    check=_check_target,
)
OPTIONS = (DELEGATE,)
