"""The probe in a target's folder: a few tokens, and each stage's expected output for them."""

from __future__ import annotations

import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llmc.errors import InputError

PROBE_NAME = "self_test.npz"
PROBE_TOKENS = 12
SKETCH_SIZE = 256
# A chunk's update counts as at least this fraction of the token's norm. Otherwise rounding could fail a tiny update.
LEAST_UPDATE = 0.1

_ARRAY_OVERHEAD = 400  # an array's header, and its two entries in the archive


@dataclass(frozen=True)
class Expected:
    values: np.ndarray  # a row for each token: hidden states, or a sketch of logits
    limit: float  # the largest error allowed


@dataclass(frozen=True)
class Probe:
    ids: np.ndarray
    position_offset: int
    stages: dict[str, Expected]  # a stage's input is the expected output of the embedding or chunk before it
    model: Expected  # a sketch of the centred logits

    def write(self, path: Path) -> None:
        """Writes the probe as an `.npz` file, deterministically."""
        parts = {"model": self.model, **{f"stage.{name}": item for name, item in self.stages.items()}}
        arrays = {
            "ids": self.ids.astype(np.int32),
            "position_offset": np.array(self.position_offset, np.int32),
            "limits": np.array([item.limit for item in parts.values()]),
            **{name: np.ascontiguousarray(item.values, np.float32) for name, item in parts.items()},
        }
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                np.save(content := io.BytesIO(), array)
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), content.getvalue())

    @classmethod
    def read(cls, path: Path, stages: list[str]) -> Probe:
        try:
            with np.load(path, allow_pickle=False) as arrays:
                names = ["model", *(f"stage.{name}" for name in stages)]
                model, *parts = (
                    Expected(arrays[name], float(limit)) for name, limit in zip(names, arrays["limits"], strict=True)
                )
                return cls(arrays["ids"], int(arrays["position_offset"]), dict(zip(stages, parts, strict=True)), model)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is damaged: {error}. Copy or export the bundle again.") from error


def probe_bytes(widths: list[int], heads: int) -> int:
    """Returns an upper bound on a probe's file size, for stages whose hidden states have these widths."""
    columns = sum(widths) + (heads + 1) * SKETCH_SIZE
    return 4 * PROBE_TOKENS * columns + (len(widths) + heads + 4) * _ARRAY_OVERHEAD


def sketch(logits: np.ndarray, centred: bool = False) -> np.ndarray:
    """Returns a count sketch of each row: sums of columns with fixed pseudo-random signs.

    It roughly preserves norms and distances, so every logit is checked with a fraction of the bytes.
    """
    columns = logits.shape[1]
    mixed = np.arange(1, columns + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    signs, buckets = np.where(mixed >> np.uint64(63), -1.0, 1.0), np.arange(columns) % SKETCH_SIZE
    rows = (row - row.mean(dtype=np.float64) if centred else row for row in logits)
    return np.stack([np.bincount(buckets, row * signs, SKETCH_SIZE) for row in rows]).astype(np.float32)


def token_errors(expected: np.ndarray, actual: np.ndarray, given: np.ndarray | None = None) -> np.ndarray:
    """Returns each token's error relative to its norm or, with a chunk's input `given`, to the chunk's update."""
    expected = expected.astype(np.float64)
    scale = np.linalg.norm(expected, axis=1)
    if given is not None and given.shape == expected.shape:
        scale = np.linalg.norm(expected - given, axis=1).clip(LEAST_UPDATE * scale, scale)
    return np.linalg.norm(actual - expected, axis=1) / scale.clip(max(1e-3 * float(np.median(scale)), 1e-30))
