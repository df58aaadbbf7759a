"""Reads and validates `manifest.json`, which is untrusted input."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Literal, get_args, get_origin, get_type_hints

from llmc.bundle.manifest import FORMAT_VERSION, Manifest, TargetEntry
from llmc.bundle.migrations import migrate
from llmc.bundle.ports import STATE_ROLES, Interface
from llmc.errors import InputError, UnsupportedError

MAX_MANIFEST_BYTES = 64 * 2**20

_field_types = cache(get_type_hints)


def read_manifest(path: Path) -> Manifest:
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        data = json.loads(path.read_bytes())
        _check_version(path, data)
        data = migrate(data, path.parent, FORMAT_VERSION)
        manifest = _build(Manifest, data, "manifest")
        _check_contents(manifest)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Copy or export the bundle again.") from error
    return manifest


def graph_paths(target: TargetEntry) -> Iterator[str]:
    """Yields every path that a target's entry names."""
    if target.flexible:
        yield target.flexible
    for stage in target.stages:
        for graph in stage.graphs:
            yield graph.file
            yield from graph.compiled.values()
    for function in target.functions.values():
        yield from function.paths
    yield from target.compiled.values()
    yield from target.adapters.values()


def _check_version(path: Path, data: Any) -> None:
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int:
        raise ValueError("it has no format_version")
    if not 1 <= version <= FORMAT_VERSION:
        raise UnsupportedError(
            f"{path} has format version {version}, and this llmc reads versions 1 to {FORMAT_VERSION}. "
            "Export the model again, or run it with the llmc that wrote it."
        )


def _build(kind: Any, value: Any, where: str) -> Any:
    """Converts JSON to the annotated type `kind`. Unknown keys are ignored, so that later versions can add some."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"{where} must be one of {', '.join(arguments)}")
        return value
    expected = dict if is_dataclass(kind) else origin or kind
    if type(value) is not expected and (expected, type(value)) != (float, int):
        raise ValueError(f"{where} must be of type {expected.__name__}")
    if is_dataclass(kind):
        return _build_record(kind, value, where)
    if origin is list:
        return [_build(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is dict:
        return {key: _build(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, int) and value < 0:
        raise ValueError(f"{where} is negative")
    return value


def _build_record(kind: Any, value: dict[str, Any], where: str) -> Any:
    given = {}
    for field in fields(kind):
        if field.name in value:
            given[field.name] = _build(_field_types(kind)[field.name], value[field.name], f"{where}.{field.name}")
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{where}.{field.name} is missing")
    return kind(**given)


def _check_contents(manifest: Manifest) -> None:
    if not manifest.targets or not manifest.shapes:
        raise ValueError("it lists no target or no shape")
    try:
        shapes = {(shape.tokens, shape.cache) for shape in manifest.static_shapes}
    except InputError as error:
        raise ValueError(f"its shapes {manifest.shapes} are not valid") from error
    for path in manifest.files:
        _check_path(path)
    for name, target in manifest.targets.items():
        for path in graph_paths(target):
            _check_path(path)
        _check_interface(target.interface, f"target {name}")
        _check_calls(target, f"target {name}")
        if target.adapters.keys() != set(manifest.adapter_names):
            raise ValueError(f"target {name} does not have one file for each of the bundle's adapters")
        stages = target.stages
        if not (stages[0].role == "embedding" and stages[-1].gives_logits if stages else target.flexible):
            raise ValueError(f"target {name} lacks its embedding or its head")
        for stage in target.stages:
            held = {(graph.tokens, graph.cache) for graph in stage.graphs}
            if not held or min(held)[0] < 1 or (stage.interface.states and not shapes <= held):
                raise ValueError(f"stage {stage.name} of target {name} lacks a graph for one of the shapes")
            _check_interface(stage.interface, f"stage {stage.name} of target {name}")
            taken, given = (
                {port.role for port in ports} for ports in (stage.interface.inputs, stage.interface.outputs)
            )
            if not taken & {"ids", "hidden"} or not given & {"hidden", "logits"}:
                raise ValueError(f"stage {stage.name} of target {name} lacks its main input or output")


def _check_calls(target: TargetEntry, where: str) -> None:
    for call in (call for stage in target.stages for graph in stage.graphs for call in graph.calls):
        if call.function not in target.functions:
            raise ValueError(f"{where} calls the function {call.function}, which it does not list")
        if len(call.offsets) != len(target.functions[call.function].weights) or min(call.offsets, default=0) < 0:
            raise ValueError(f"a call of {call.function} in {where} does not give an offset for each weight")


def _check_interface(interface: Interface, where: str) -> None:
    for state in interface.states:
        if state.kind == "ring" and not 0 < state.window <= state.capacity - state.spare:
            raise ValueError(f"the ring {state.name} of {where} does not hold its window")
        if state.kind != "recurrent" and len(state.shape) not in (0, 2):
            raise ValueError(f"the state {state.name} of {where} must have a shape of [heads, size]")
    names = {state.name for state in interface.states}
    for port in (*interface.inputs, *interface.outputs):
        if port.role in STATE_ROLES and port.state not in names:
            raise ValueError(f"the port {port.name} of {where} names no declared state")


def _check_path(path: str) -> None:
    if not path or PureWindowsPath(path).anchor or "\\" in path or "\0" in path or ".." in PurePosixPath(path).parts:
        raise ValueError(f"the path {path!r} points outside the bundle")
