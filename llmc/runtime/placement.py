"""Decides which device runs each stage."""

from __future__ import annotations

import logging

from llmc.errors import InputError, UnsupportedError
from llmc.runtime.engines.base import Engine

log = logging.getLogger("llmc")


def choose_device(engine: Engine, device: str | None) -> str:
    """Returns the device to use, and raises if it is absent. None means the CPU, or else the engine's first device."""
    present = engine.devices()
    if device is None and "cpu" not in present and present:
        device = next(iter(present))
        log.info("This target does not run on a CPU, so it uses the %s: %s", device, present[device])
        return device
    device = "cpu" if device is None else str(device).lower()
    if device not in present:
        raise UnsupportedError(f"This target has no {device} device here. {_list_devices(present)}")
    if device != "cpu":
        log.info("Using the %s: %s", device, present[device])
    return device


def place_stages(engine: Engine, device: str, offload: int | None = None) -> list[str]:
    """Returns each stage's device: `device` for all, or for the first `offload` chunks with the rest on the CPU."""
    stages = engine.target.stages
    if not stages and (device != "cpu" or offload is not None):
        raise UnsupportedError(
            "llmc runs this target whole and on the CPU. Leave out --device and --offload, or choose another target."
        )
    if offload is None:
        return [device] * len(stages)
    chunks = [index for index, stage in enumerate(stages) if stage.role == "chunk"]
    if device == "cpu":
        raise InputError("--offload moves chunks off the CPU. Name the device that takes them: --device gpu or npu.")
    if type(offload) is not int or not 0 <= offload <= len(chunks):
        raise InputError(f"Cannot offload {offload!r} chunks: this bundle has {len(chunks)}. Give 0 to {len(chunks)}.")
    if "cpu" not in engine.devices():
        raise UnsupportedError(
            f"This target runs on the {device} alone, so no part can stay on the CPU. Drop --offload."
        )
    return [device if index in chunks[:offload] else "cpu" for index in range(len(stages))]


def _list_devices(present: dict[str, str]) -> str:
    listed = ", ".join(f"{name} ({description})" for name, description in present.items()) or "none"
    return f"Present: {listed}. Choose one with --device, or install the device's driver."
