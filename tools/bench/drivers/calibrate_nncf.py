"""optimum-intel with NNCF's AWQ and scale estimation, on 32 windows of 256 tokens: MODEL OUTPUT TEXT."""

import sys
from pathlib import Path

from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig
from transformers import AutoTokenizer

model, output, text = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model)
ids = tokenizer.encode(Path(text).read_text()[:400_000], add_special_tokens=False)
starts = range(0, len(ids) - 256, len(ids) // 32)[:32]
settings = OVWeightQuantizationConfig(
    bits=4,
    sym=True,
    ratio=1.0,
    group_size=64,
    quant_method="awq",
    scale_estimation=True,
    tokenizer=model,
    dataset=[tokenizer.decode(ids[start : start + 256]) for start in starts],
    num_samples=32,
)
OVModelForCausalLM.from_pretrained(model, export=True, quantization_config=settings).save_pretrained(output)
