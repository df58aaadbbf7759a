"""Imports Intel's packages with their telemetry off."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

_TELEMETRY = "openvino_telemetry"


def import_without_telemetry(name: str) -> Any:
    """Imports `openvino`, `nncf`, `openvino_tokenizers` or `openvino_genai`.

    Each falls back on a stub of its own when the telemetry package cannot be imported. Hiding that package for the
    moment sends nothing, and neither reads nor writes the user's consent file.
    """
    modules: dict[str, Any] = sys.modules
    loaded = modules.get(_TELEMETRY)
    modules[_TELEMETRY] = None
    try:
        return import_module(name)
    finally:
        modules.pop(_TELEMETRY, None)
        if loaded:
            modules[_TELEMETRY] = loaded
