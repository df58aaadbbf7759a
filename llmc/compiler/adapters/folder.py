"""Opens the folder that peft's `save_pretrained` wrote. Only the config and the weight file's header are read."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llmc.compiler.checkpoint import StoredTensor, read_safetensors_header, read_torch_header
from llmc.compiler.input_files import InputFiles
from llmc.errors import InputError, UnsupportedError
from llmc.inputs.adapter_config import LoraSettings, read_lora_settings

_CONFIG = "adapter_config.json"
_READERS = {"adapter_model.safetensors": read_safetensors_header, "adapter_model.bin": read_torch_header}
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<side>[AB])\.weight|embedding_(?P<table_side>[AB]))")


class StoredFactors(NamedTuple):
    down: StoredTensor
    up: StoredTensor


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    files: tuple[Path, ...]  # the config and the weights
    settings: LoraSettings
    factors: Mapping[str, StoredFactors]  # by module path
    others: Mapping[str, StoredTensor]  # by parameter name. peft saves an adapted embedding or head whole, too

    def __str__(self) -> str:
        return f"The adapter {self.path}"


def open_adapter(path: Path, inputs: InputFiles) -> AdapterFolder:
    """Returns the adapter in a folder, which may be named by one of its files. `inputs` starts watching them."""
    folder = path.parent if path.name in (_CONFIG, *_READERS) and path.is_file() else path
    if not (folder / _CONFIG).is_file():
        inside = sorted(file.parent for file in folder.glob(f"*/{_CONFIG}"))
        problem = f"{folder} has no {_CONFIG}" if folder.is_dir() else f"There is no adapter folder {folder}"
        remedy = f"Did you mean {inside[0]}?" if inside else "Name the local folder that peft's save_pretrained wrote."
        raise InputError(f"{problem}. {remedy}")
    inputs.add(folder / _CONFIG, *(folder / name for name in _READERS))
    settings = read_lora_settings(folder / _CONFIG)
    weights = next((folder / name for name in _READERS if (folder / name).is_file()), None)
    if weights is None:
        raise InputError(f"{folder} has no adapter_model.safetensors. Copy or download the whole adapter.")
    sides: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    others = {}
    for name, tensor in _READERS[weights.name](weights).items():
        if match := _FACTOR.fullmatch(name.removeprefix(_PREFIX)):
            sides[match["module"]][match["side"] or match["table_side"]] = tensor
        else:
            others[name.removeprefix(_PREFIX).replace(".base_layer.", ".")] = tensor
    if not sides:
        raise InputError(f"{weights} holds no lora_A and lora_B tensors. Save it again with peft's save_pretrained.")
    factors = {module: _paired(module, pair, settings, weights) for module, pair in sides.items()}
    return AdapterFolder(folder, (folder / _CONFIG, weights), settings, factors, others)


def _paired(module: str, sides: Mapping[str, StoredTensor], settings: LoraSettings, file: Path) -> StoredFactors:
    if missing := {"A", "B"} - sides.keys():
        raise InputError(f"{file} lacks lora_{missing.pop()} of {module}. Save or download the adapter again.")
    down, up = sides["A"], sides["B"]
    for tensor in (down, up):
        if len(tensor.shape) != 2 or not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
            raise UnsupportedError(
                f"{tensor.name} in {file} is {tensor.dtype} {list(tensor.shape)}, and llmc applies only float matrices "
                "to linear layers and embeddings. Merge it with peft's merge_and_unload(), and export the saved model."
            )
    remedy = "Use the config that these weights were saved with."
    if not down.shape[0] == up.shape[1] == settings.rank(module):
        raise InputError(
            f"{file} has factors of {list(down.shape)} and {list(up.shape)} for {module}, and {_CONFIG} gives it the "
            f"rank {settings.rank(module)}. {remedy}"
        )
    if not settings.may_adapt(module):
        raise InputError(f"{file} has factors for {module}, which is no target module in {_CONFIG}. {remedy}")
    return StoredFactors(down, up)
