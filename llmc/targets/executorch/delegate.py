"""The function that `--delegate` names."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from llmc.compiler.code_identity import code_identity
from llmc.errors import InputError, UnsupportedError
from llmc.targets.executorch.form import XNNPACK, Form


@dataclass(frozen=True)
class Delegate:
    """The user's delegate, sent to workers by name. `source` hashes its module and the user's code that it imports."""

    reference: str
    source: str
    file: Path | None

    @classmethod
    def find(cls, reference: str, form: Form) -> Delegate:
        """Loads the delegate and calls it once, so that any error appears before calibration."""
        home, _, name = reference.rpartition(":")
        if home.endswith(".py"):
            reference = f"{Path(home).resolve()}:{name}"
        module, function = _load(reference)
        try:
            inspect.signature(function).bind(**_arguments(function, "chunk0"))
        except TypeError as error:
            raise InputError(
                f"The delegate {reference} must be a function with no required parameter but `stage`: {error}."
            ) from None
        file = getattr(module, "__file__", None)
        delegate = cls(reference, code_identity(module, outside=False), Path(file) if file else None)
        specs = [getattr(item, "delegation_spec", None) for item in delegate.partitioners("chunk0")]
        if form.static and any(spec and spec.backend_id == XNNPACK for spec in specs):
            raise UnsupportedError(
                f"The delegate {reference} is XNNPACK's, which has no 16-bit integer activations. Use -p A8W4 or A8W8."
            )
        return delegate

    def partitioners(self, stage: str) -> list[Any]:
        from llmc.targets.executorch import vendor

        function = _load(self.reference)[1]
        try:
            result = function(**_arguments(function, stage))
        except Exception as error:
            raise InputError(
                f"The delegate {self.reference} raised {type(error).__name__}: {error}. --debug shows the traceback."
            ) from error
        found = list(result) if isinstance(result, list | tuple) else [result]
        if not found or not all(isinstance(item, vendor.Partitioner) for item in found):
            raise InputError(
                f"The delegate {self.reference} returned {result!r:.80}. "
                "It must return an ExecuTorch Partitioner, or a list of them."
            )
        return found


def _arguments(function: Callable[..., Any], stage: str) -> dict[str, str]:
    return {"stage": stage} if "stage" in inspect.signature(function).parameters else {}


def _load(reference: str) -> tuple[ModuleType, Any]:
    # Imported first, so that the user's own imports of ExecuTorch print nothing.
    import_module("llmc.targets.executorch.vendor")
    home, _, name = reference.rpartition(":")
    try:
        module = _run_file(home) if home.endswith(".py") else import_module(home)
        return module, reduce(getattr, name.split("."), module)
    except Exception as error:
        raise InputError(
            f"The delegate {reference} could not be loaded: {type(error).__name__}: {error}. "
            "Name it as module:function or file.py:function, and install what it imports."
        ) from error


def _run_file(path: str) -> ModuleType:
    spec = spec_from_file_location("llmc_delegate", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
