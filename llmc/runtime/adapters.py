"""Reads an adapter's factors from a bundle, and fits them to a graph's inputs."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import numpy as np

from llmc.errors import InputError
from llmc.runtime.arrays import Port, aligned_zeros

Tensors = Mapping[str, np.ndarray]  # an adapter's factors by port, each [rank, size]

BASE_MODEL: Tensors = MappingProxyType({})

_LARGEST_HEADER = 2**26


def check_adapter(name: object, names: Sequence[str]) -> None:
    """Raises unless `name` is None, for the base model, or one of the bundle's adapters."""
    if name is not None and name not in names:
        remedy = f"Choose from {', '.join(names)}." if names else "It has none: export with --adapter NAME=DIR."
        raise InputError(f"This bundle has no adapter {name!r}. {remedy}")


def read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Returns a file's float32 tensors, in aligned arrays. A device need not have the safetensors package."""
    tensors = {}
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        for name, entry in json.loads(file.read(min(length, _LARGEST_HEADER))).items():
            start, end = entry["data_offsets"]
            size = 4 * math.prod(entry["shape"])
            if entry["dtype"] != "F32" or end - start != size or 8 + length + end > path.stat().st_size:
                raise ValueError(f"its {name} is not a whole float32 tensor")
            tensors[name] = aligned_zeros(Port(tuple(entry["shape"]), np.dtype(np.float32)))
            file.seek(8 + length + start)
            file.readinto(tensors[name].data)
    return tensors


def adapter_feed(ports: Mapping[str, Port], tensors: Tensors) -> dict[str, np.ndarray]:
    """Returns an array for each adapter port, with zeros where the adapter has a lower rank or no factor.

    A port with a rank of 0 takes any rank.
    """
    feed = {}
    for name, port in ports.items():
        rank, size = port.shape
        factor = tensors.get(name, np.zeros((0, size), port.dtype))
        fitted = Port((rank or len(factor), size), port.dtype)
        if Port(factor.shape, factor.dtype) == fitted:
            feed[name] = factor
        else:
            feed[name] = aligned_zeros(fitted)
            feed[name][: len(factor)] = factor
    return feed
