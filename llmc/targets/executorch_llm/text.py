"""What the stock runner needs for text: a tokenizer, and the ids of the start and stop tokens."""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np

from llmc.runtime.text import TOKENIZER_CONFIG_NAME, TOKENIZER_NAME, Tokenizer
from llmc.targets.stock_text import applied_settings, warn_of_differences

RUNTIME = "ExecuTorch's LLM runner"


def token_id_methods(bundle: Path, vocabulary: int) -> dict[str, list[int]]:
    """Returns the results of `get_bos_id` and `get_eos_ids`, for those of the tokens that the model has."""
    settings = applied_settings(bundle, RUNTIME, ("eos_token_id",))
    starts, stops = (np.ravel(settings.get(name, [])).tolist() for name in ("bos_token_id", "eos_token_id"))
    if Tokenizer.exists(bundle):
        stops.append(Tokenizer(bundle).eos_id)
    methods = {"get_bos_id": starts[:1], "get_eos_ids": list(dict.fromkeys(stops))}
    known = {name: [n for n in ids if isinstance(n, int) and 0 <= n < vocabulary] for name, ids in methods.items()}
    return {name: ids for name, ids in known.items() if ids}


def tokenizer_files(bundle: Path) -> list[Path]:
    return [bundle / name for name in (TOKENIZER_NAME, TOKENIZER_CONFIG_NAME) if (bundle / name).exists()]


def write_tokenizer(bundle: Path, folder: Path) -> None:
    if Tokenizer.exists(bundle):
        for file in tokenizer_files(bundle):
            shutil.copyfile(file, folder / file.name)
        remedy = "The runner takes only text, so run `forward` on token ids in your own loop, or choose another target."
        warn_of_differences(bundle, folder, "pytorch_tokenizers", RUNTIME, None, remedy)
