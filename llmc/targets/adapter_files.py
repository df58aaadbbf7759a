"""Writes a file for each adapter that is chosen at run time, with its factors as the target's graphs take them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from llmc.bundle.adapters import factor_ports
from llmc.compiler.adapters import adapter_names, updates_of
from llmc.compiler.ir import Program
from llmc.compiler.weights import Factors, TransposedWeight, Weight
from llmc.targets.base import Build, Job, Target
from llmc.targets.weight_files import writing_memory, writing_seconds

Tensors = Mapping[str, Weight]

_FLOAT = 4
_ENTRY_BYTES = 72  # of a tensor in a file's header, besides its name


def by_port(update: str, factors: Factors) -> Tensors:
    """Returns the factors by port, both with the rank first: products of one token read them fastest that way."""
    return dict(zip(factor_ports(update), (factors.down, TransposedWeight(factors.up)), strict=True))


def write_safetensors(tensors: Tensors, path: Path) -> None:
    """Writes float32 tensors one tile at a time. The safetensors package would need them all in memory."""
    entries, end = {}, 0
    for name, weight in tensors.items():
        start, end = end, end + _FLOAT * weight.size
        entries[name] = {"dtype": "F32", "shape": weight.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % 64)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for weight in tensors.values():
            for start, stop in weight.tiles():
                file.write(weight.read_rows(start, stop).contiguous().numpy().data)


@dataclass(frozen=True)
class AdapterForm:
    """How a target stores an adapter. The default is what `Engine.read_adapter` reads."""

    suffix: str = "safetensors"
    tensors: Callable[[str, Factors], Tensors] = by_port  # of one update
    write: Callable[[Tensors, Path], None] = write_safetensors
    copies: int = 0  # of the whole adapter, which `write` holds in memory


def with_adapter_files(build: Build, target: Target, program: Program, form: AdapterForm | None = None) -> Build:
    """Returns the build with a job and a manifest entry for each of the program's adapters."""
    form, updates = form or AdapterForm(), updates_of(program)
    jobs, files = [], {}
    for name in adapter_names(program):
        parts = (form.tensors(update.name, update.factors[name]) for update in updates if name in update.factors)
        tensors = {key: weight for part in parts for key, weight in part.items()}
        file, elements = f"adapters/{name}.{form.suffix}", sum(weight.size for weight in tensors.values())
        size = _FLOAT * elements + sum(_ENTRY_BYTES + len(key) for key in tensors)
        files[name] = target.path(file)
        jobs.append(
            Job(
                f"adapter {name}",
                partial(_write, form.write, tensors, file),
                makes=(file,),
                memory=writing_memory(tensors.values()) + form.copies * size,
                size=size,
                work=writing_seconds(elements),
                stored={f"adapter {name}": size},
            )
        )
    return Build(replace(build.entry, adapters=files), [*build.jobs, *jobs])


def _write(write: Callable[[Tensors, Path], None], tensors: Tensors, file: str, folder: Path) -> None:
    (folder / file).parent.mkdir(exist_ok=True)
    write(tensors, folder / file)
