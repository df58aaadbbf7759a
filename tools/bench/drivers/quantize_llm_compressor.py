"""Quantizes to 4 bits with llm-compressor's GPTQ: MODEL OUTPUT SEQUENCES SETTINGS, as quantize_auto_round.py does."""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from llmcompressor.modifiers.transform import SpinQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, output, sequences, given = sys.argv[1:]
settings, windows = json.loads(given), json.loads(Path(sequences).read_text())
rotations, dtype = settings.pop("rotations", []), getattr(torch, settings.pop("dtype"))
# Hadamard blocks of 64 divide every width of the model.
recipe = (
    [SpinQuantModifier(rotations=rotations, transform_type="hadamard", transform_block_size=64)] if rotations else []
)
group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "observer": "mse", **settings}}
recipe.append(GPTQModifier(config_groups={"layers": group}, ignore=["lm_head"]))
model, tokenizer = AutoModelForCausalLM.from_pretrained(source, dtype=dtype), AutoTokenizer.from_pretrained(source)
data = Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * len(ids) for ids in windows]})
oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, num_calibration_samples=len(windows))
model.save_pretrained(output, save_compressed=True)
tokenizer.save_pretrained(output)
