"""Which of a checkpoint's files hold its weights."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from llmc.compiler.checkpoint.files import GET_AGAIN, read_json_object
from llmc.compiler.checkpoint.meta_files import is_meta_form, weight_file
from llmc.compiler.checkpoint.safetensors_file import read_safetensors_header
from llmc.compiler.checkpoint.stored_tensor import StoredTensor
from llmc.compiler.checkpoint.torch_file import read_torch_header
from llmc.errors import InputError, UnsupportedError

# In transformers' order of preference.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class Layout:
    files: list[str]
    """Relative to the checkpoint's folder."""
    homes: dict[str, str] = field(default_factory=dict)
    """The file that holds each tensor, if the checkpoint has an index."""


def find_layout(folder: Path, names: Collection[str]) -> Layout | None:
    """Returns which of the files `names` hold the weights, or None. Only a shard index has to be in `folder` yet."""
    for entry in ENTRY_FILES:
        if entry in names:
            return _read_index(folder / entry) if entry.endswith(".json") else Layout([entry])
    return _shards_without_index(names) or (Layout([weight_file(names)]) if is_meta_form(names) else None)


def read_tensors(folder: Path, layout: Layout) -> dict[str, StoredTensor]:
    missing = [name for name in layout.files if not (folder / name).exists()]
    if missing and len(layout.files) > 1:
        raise InputError(
            f"{folder} lacks {len(missing)} of its {len(layout.files)} shards: {', '.join(missing[:5])}"
            f"{', ...' if len(missing) > 5 else ''}. Download or copy what is missing."
        )
    readers = {True: read_safetensors_header, False: read_torch_header}
    return merge_shards({name: readers[name.endswith(".safetensors")](folder / name) for name in layout.files}, layout)


def merge_shards(shards: dict[str, dict[str, StoredTensor]], layout: Layout) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file, shard in shards.items():
        for name, tensor in shard.items():
            if name in tensors and name not in layout.homes:
                raise InputError(
                    f"{name} is in both {tensors[name].path} and {file}, and no index says which one counts. "
                    "Restore the checkpoint's index."
                )
            if name not in tensors or layout.homes[name] == file:
                tensors[name] = tensor
    return tensors


def no_weights_error(where: str, names: Collection[str]) -> InputError:
    if any(name.lower().endswith(".gguf") for name in names):
        return UnsupportedError(
            f"{where} holds GGUF files, which llmc cannot read. Name the model they were made from."
        )
    if "adapter_config.json" in names:
        return UnsupportedError(
            f"{where} is a PEFT adapter, not a whole model. Name its base model, and add --adapter or --merge-adapter."
        )
    suffixes = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx")
    others = sorted(name for name in names if name.endswith(suffixes))
    found = f" It has {', '.join(others[:5])}, which llmc does not recognize as weights." if others else ""
    return InputError(
        f"{where} has no weights: no model.safetensors, pytorch_model.bin or index of shards.{found} "
        "Download the weights, or write them with save_pretrained."
    )


def _read_index(path: Path) -> Layout:
    homes = read_json_object(path).get("weight_map")
    if not isinstance(homes, dict) or not homes or not all(isinstance(file, str) for file in homes.values()):
        raise InputError(f"{path} has no weight_map from tensor names to files. {GET_AGAIN}")
    files = sorted(set(homes.values()))
    for file in files:
        # Check the name and not the resolved path: in the hub's cache, every file is a link to another folder.
        parsed = PureWindowsPath(file)
        if parsed.anchor or ".." in parsed.parts or not parsed.parts or "\0" in file or len(file) > 255:
            raise InputError(f"{path} points outside its folder, to {file[:255]!r}. Keep the shards beside the index.")
    return Layout(files, homes)


def _shards_without_index(names: Collection[str]) -> Layout | None:
    """Returns the layout that numbered shard names imply, or None unless they form exactly one series."""
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin")):
        matches = (re.fullmatch(rf"{stem}-\d{{5}}-of-(\d{{5}})\.{suffix}", name) for name in names)
        totals = {int(match[1]) for match in matches if match} - {0}
        if len(totals) == 1:
            (total,) = totals
            return Layout([f"{stem}-{number:05}-of-{total:05}.{suffix}" for number in range(1, total + 1)])
    return None
