"""Turns the JSON of an older manifest into the present format, in memory. The bundle's files stay as they are."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]

_PARTS = ("key", "value")


def migrate(data: Json, folder: Path, version: int) -> Json:
    """Returns the manifest in format `version`. `folder` holds the bundle."""
    written = data["format_version"]
    for old in range(written, version):
        try:
            data = _STEPS[old](data, folder)
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"it is not a manifest of format {old} ({type(error).__name__}: {error})") from error
    return data if written == version else data | {"format_version": version, "migrated_from": written}


def _declare_ports(data: Json, folder: Path) -> Json:
    """Migrates format 1 to 2. Format 1 listed only cache slots, and implied the rest through port names."""
    for target in data["targets"].values():
        caches = [cache for stage in target["stages"] for cache in stage.get("caches", [])]
        for stage in target["stages"]:
            stage["interface"] = _stage_interface(stage, target)
        if target.get("flexible"):
            target["interface"] = _whole_interface(target, caches, folder)
    return data


def _stage_interface(stage: Json, target: Json) -> Json:
    states = _states(stage.get("caches", []))
    masks = {state["window"]: state["name"] for state in reversed(states)}
    inputs = [
        _port("ids") if stage["role"] == "embedding" else _port("hidden"),
        _port("positions"),
        *(_port("mask", f"mask_{window}" if window else "mask", masks[window]) for window in sorted(masks)),
        *_state_ports("state_in", "past_{name}", states),
    ]
    hidden = "hidden_out" if target["engine"] in ("onnx", "openvino", "qnn") else "hidden"
    in_place = target["engine"] == "onnx" or target["cache_form"] == "in_place"
    outputs = [
        _port("logits") if stage["role"] == "head" else _port("hidden", hidden),
        *_state_ports("state_out", "present_{name}" if in_place else "new_{name}", states),
    ]
    if target["engine"] == "executorch":  # its methods take their inputs by position
        taken = target["settings"]["files"][stage["graphs"][0]["file"]]["inputs"]
        inputs = [port for port in inputs if port["name"] in taken]
    return {"inputs": inputs, "outputs": outputs, "states": states}


def _whole_interface(target: Json, caches: list[Json], folder: Path) -> Json:
    inputs, outputs, states = [], [_port("logits")], _states(caches)
    if target["engine"] == "onnx":
        inputs = [_port("ids"), _port("positions"), _port("first_kept")]
        inputs += _state_ports("state_in", "past_{name}", states)
        outputs += _state_ports("state_out", "present_{name}", states)
    elif target["engine"] == "onnx_genai":
        states = _states([{"index": index} for index in range(_onnx_genai_layers(folder))])
        inputs = [_port("ids", "input_ids"), *_state_ports("state_in", "past_key_values.{slot}.{part}", states)]
        outputs += _state_ports("state_out", "present.{slot}.{part}", states)
    elif target["engine"] == "openvino":
        inputs = [_port("ids", "input_ids"), _port("positions", "position_ids")]
        inputs += [_port("first_kept")] if target["stages"] else []
    return {"inputs": inputs, "outputs": outputs, "states": states}


def _onnx_genai_layers(folder: Path) -> int:
    try:
        config = json.loads((folder / "onnx-genai" / "genai_config.json").read_bytes())
        return min(int(config["model"]["decoder"]["num_hidden_layers"]), 2**12)
    except (OSError, ValueError, LookupError, TypeError):
        return 0  # the file check reports the problem if this target is used


def _states(caches: list[Json]) -> list[Json]:
    """Returns a key and a value state per cache. Format 1 has no shape or dtype, so the graph supplies them."""
    common = {"kind": "append", "shape": [], "dtype": ""}
    return [
        {"name": f"{part}_{cache['index']}", "slot": cache["index"], "window": cache.get("window", 0), **common}
        for cache in caches
        for part in _PARTS
    ]


def _port(role: str, name: str = "", state: str = "") -> Json:
    return {"name": name or role, "role": role, "state": state}


def _state_ports(role: str, pattern: str, states: list[Json]) -> list[Json]:
    return [
        _port(role, pattern.format(part=_PARTS[number % 2], **state), state["name"])
        for number, state in enumerate(states)
    ]


_STEPS: dict[int, Callable[[Json, Path], Json]] = {1: _declare_ports}
