"""Qualcomm's plugin for ONNX Runtime: the chips, and sessions on the NPU. The compiler's workers use it too."""

from __future__ import annotations

import os
import platform
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from types import MappingProxyType
from typing import Any

from llmc.runtime.engines.ort_support import onnxruntime, session_options

PACKAGE = "onnxruntime-qnn"

# Name -> Qualcomm's number for it. All have Hexagon v73 or later: earlier ones lose 25 dB in a 16-bit product.
CHIPS = {"sm8550": 43, "sm8650": 57, "sm8750": 69, "sm8850": 87, "sc8380xp": 60, "qcs9100": 77}

# The provider ignores an option or a value that it does not know, so these must be spelled as in its source.
PERFORMANCE_MODE, FINALIZATION_MODE = "htp_performance_mode", "htp_graph_finalization_optimization_mode"
SHARED_MEMORY = {"enable_htp_shared_memory_allocator": "1"}
_NO_OPTIONS: Mapping[str, str] = MappingProxyType({})

_noticed, _redirecting = threading.Event(), threading.Lock()


def is_emulated() -> bool:
    """Returns whether the NPU's library is Qualcomm's emulator, as it is on x86 Linux."""
    return sys.platform == "linux" and platform.machine() == "x86_64"


@cache
def npu_device() -> Any:
    """Returns the plugin's device for the NPU or its emulator, or None."""
    plugin = import_module("onnxruntime_qnn")
    if not _plugin_devices(plugin):
        onnxruntime.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    # The plugin lists the emulator as a CPU.
    wanted = onnxruntime.OrtHardwareDeviceType.CPU if is_emulated() else onnxruntime.OrtHardwareDeviceType.NPU
    return next((device for device in _plugin_devices(plugin) if device.device.type == wanted), None)


def _plugin_devices(plugin: Any) -> list[Any]:
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == plugin.EP_NAME]


def provider_options(chip: str | None) -> dict[str, str]:
    """Returns the provider options that llmc's graphs need. With `chip` None, it compiles for the present chip."""
    return {
        "offload_graph_io_quantization": "0",
        # Keeps grouped weights in integer kernels. It is exact, as their scales are on the grid that it rounds to.
        "enable_block_quant_weight_optimization": "1",
        **({"soc_model": str(CHIPS[chip])} if chip else {}),
    }


def add_npu(options: Any, chip: str | None, tuning: Mapping[str, str]) -> None:
    """Adds the provider to a session's options."""
    plugin = import_module("onnxruntime_qnn")
    settings = {"backend_path": plugin.get_qnn_htp_path(), **provider_options(chip), **tuning}
    options.add_provider_for_devices([npu_device() or _plugin_devices(plugin)[0]], settings)


def open_on_npu(
    path: Path,
    chip: str | None,
    threads: int | None,
    entries: Mapping[str, str],
    tuning: Mapping[str, str] = _NO_OPTIONS,
) -> Any:
    """Loads a compiled graph, or compiles a portable one for `chip`; None is the chip that is present.

    `entries` are ONNX Runtime's `ep.*` session settings, and `tuning` further provider options.
    An op that the NPU cannot run is an error.
    """
    options = session_options(threads)
    # The graphs are already in the form that the compiler wants.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for name, value in entries.items():
        options.add_session_config_entry(f"ep.{name}", value)
    add_npu(options, chip, tuning)
    with _notice_kept_off_stdout():
        return onnxruntime.InferenceSession(str(path), options, enable_fallback=False)


@contextmanager
def _notice_kept_off_stdout() -> Iterator[None]:
    """Sends to stderr the line that the emulator prints at its first load, which would end up in a reply or JSON."""
    if _noticed.is_set() or not is_emulated():
        yield
        return
    with _redirecting:
        saved = os.dup(1)
        os.dup2(2, 1)
        try:
            yield
            _noticed.set()
        finally:
            os.dup2(saved, 1)
            os.close(saved)
