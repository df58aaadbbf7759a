"""Saves the logits of a quantized checkpoint, as its maker's library runs it in float32: FOLDER IDS.npy OUTPUT.npy."""

import sys
from pathlib import Path

import numpy as np
import torch
from auto_round.export.export_to_awq.utils import dequantize_gemm
from compressed_tensors.transform import TransformConfig, apply_transform_config
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoRoundConfig

folder, windows, output = map(Path, sys.argv[1:])
config = AutoConfig.from_pretrained(folder)
settings = config.quantization_config
if settings["quant_method"] == "awq":  # AutoRound has no loader for it on a CPU, but it has the decoder
    del config.quantization_config
    model, tensors = (
        AutoModelForCausalLM.from_config(config, dtype=torch.float32),
        load_file(folder / "model.safetensors"),
    )
    for stem in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
        words, zeros, scales = (tensors.pop(stem + part) for part in ("qweight", "qzeros", "scales"))
        tensors[f"{stem}weight"] = dequantize_gemm(words, zeros, scales.float(), 4, settings["group_size"]).T
    model.load_state_dict({"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors)
else:
    is_compressed = settings["quant_method"] == "compressed-tensors"
    loader = {} if is_compressed else {"quantization_config": AutoRoundConfig(backend="torch")}
    # AutoRound's loader forces float16, whatever it is asked for.
    model = torch.nn.Module.float(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **loader))
if transforms := settings.get("transform_config"):  # transformers does not apply those that act at run time
    online = TransformConfig.model_validate(transforms)
    for scheme in online.config_groups.values():
        scheme.apply = [step for step in scheme.apply if step.location == "input"]
    apply_transform_config(model, online)
ids = np.load(windows)
logits = np.lib.format.open_memmap(output, "w+", np.float32, (*ids.shape, model.config.vocab_size))
with torch.no_grad():
    for number, window in enumerate(ids):
        logits[number] = model(torch.tensor(window)[None]).logits[0].float().numpy()
