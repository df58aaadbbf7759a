"""llmc, an ahead-of-time compiler for language models."""

from importlib import import_module
from typing import Any

from llmc.errors import Error, InputError, QualityError, UnsupportedError
from llmc.version import __version__

# Imported on first use, so that the runtime works where torch is not installed.
_HOMES = {
    "Bundle": "llmc.runtime.bundle",
    "Session": "llmc.runtime.session",
    "load": "llmc.runtime.session",
    "export": "llmc.exporter.api",
    "verify": "llmc.verification.api",
}

__all__ = ["Error", "InputError", "QualityError", "UnsupportedError", "__version__"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'llmc' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
