"""Saves the logits of a quantized checkpoint, as its maker's library runs it in float32: FOLDER IDS.npy OUTPUT.npy."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoRoundConfig

folder, windows, output = map(Path, sys.argv[1:])
method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
loader = {} if method == "compressed-tensors" else {"quantization_config": AutoRoundConfig(backend="torch")}
model, ids = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **loader), np.load(windows)
logits = np.lib.format.open_memmap(output, "w+", np.float32, (*ids.shape, model.config.vocab_size))
with torch.no_grad():
    for number, window in enumerate(ids):
        logits[number] = model(torch.tensor(window)[None]).logits[0].float().numpy()
