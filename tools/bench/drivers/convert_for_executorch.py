"""Writes a Llama-like checkpoint under the names and sizes that ExecuTorch's exporter reads: MODEL FOLDER."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "self_attn.q_proj": "attention.wq",
    "self_attn.k_proj": "attention.wk",
    "self_attn.v_proj": "attention.wv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}
SIZES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "n_layers": "num_hidden_layers",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "vocab_size": "vocab_size",
}

model, folder = map(Path, sys.argv[1:])
weights = {}
for name, tensor in load_file(model / "model.safetensors").items():
    for old, new in NAMES.items():
        name = name.replace(old, new)
    weights[name] = tensor
weights["output.weight"] = weights["tok_embeddings.weight"]
config = json.loads((model / "config.json").read_text())
sizes = {theirs: config[ours] for theirs, ours in SIZES.items()}
folder.mkdir(parents=True)
torch.save(weights, folder / "weights.pth")
(folder / "params.json").write_text(json.dumps(sizes | {"use_hf_rope": True, "use_scaled_rope": False}))
