"""Seeded PEFT adapters for the tiny models, and what peft computes with them."""

import json
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

# Ranks, scales and modules differ within each adapter and between them. `wide` lacks k_proj, so no adapter has it.
WIDE = {
    "target_modules": ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    "use_rslora": True,
    "rank_pattern": {"v_proj": 2, r"layers\.1\.mlp\.up_proj": 7},
    "alpha_pattern": {"o_proj": 3, "^model.layers.0.self_attn.q_proj": 11},
}
NARROW = {"target_modules": ["q_proj", "down_proj", "lm_head"], "r": 6}


def save_adapter(model, folder, seed=0, spread=0.06, **config) -> Path:
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        adapted = get_peft_model(_load(model), LoraConfig(**{"r": 4, "lora_alpha": 6} | config))
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.data.normal_(0, spread)
        adapted.save_pretrained(folder)
    return Path(folder)


def peft_model(model, adapter):
    """The base model, if `adapter` is None."""
    with warnings.catch_warnings(action="ignore"):
        return _load(model) if adapter is None else PeftModel.from_pretrained(_load(model), adapter).eval()


@torch.no_grad()
def logits_of(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def greedy_of(model, ids, count, vocab_size=None):
    reply = []
    while len(reply) < count:
        reply.append(int(logits_of(model, [*ids, *reply])[-1, :vocab_size].argmax()))
    return reply


def edit_config(adapter, **changes):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return adapter


def _load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
