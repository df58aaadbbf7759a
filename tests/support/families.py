"""The families that every target is tested on, each configured to use what sets it apart."""

from copy import deepcopy
from pathlib import Path

from tests.support.models import tiny_model

WINDOW = 6
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}


def _rope(theta, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **more}}


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}

# name -> the arguments of `tiny_model`
FAMILIES = {
    "llama2": {"model_type": "llama", "num_key_value_heads": 4},
    "llama3": {"model_type": "llama", **_rope(500_000.0)},
    "llama3.2": {"model_type": "llama", "tie_word_embeddings": True, **_rope(500_000.0, **LLAMA3_SCALING)},
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "gemma": {"model_type": "gemma", "num_key_value_heads": 1},
    "gemma2": {
        "model_type": "gemma2",
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 12,
        **ALTERNATING,
    },
    "gemma3": {"model_type": "gemma3_text", "query_pre_attn_scalar": 12, **ALTERNATING},
    "phi": {"model_type": "phi"},
    "phi3": {"model_type": "phi3", "original_max_position_embeddings": 256},
    "persimmon": {"model_type": "persimmon"},
    "gpt2": {"model_type": "gpt2"},
    "gpt_neox": {"model_type": "gpt_neox"},
    "stablelm": {"model_type": "stablelm", "use_qkv_bias": True},
    "olmo2": {"model_type": "olmo2"},
    "granite": {
        "model_type": "granite",
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.125,
        "logits_scaling": 2.0,
    },
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [1, 0]},
}


LONGROPE_SWITCH = 16

# Families whose attention needs an optional feature of a target.
ATTENTION_VARIANTS = {
    "bloom": {"model_type": "bloom"},
    "mpt": {"model_type": "mpt", "max_seq_len": 256},
    "sinks": {"model_type": "granite_swa", "attention_multiplier": 0.25, **ALTERNATING},
    "longrope": {
        "model_type": "phi3",
        "original_max_position_embeddings": LONGROPE_SWITCH,
        **_rope(1e4, rope_type="longrope", short_factor=[1.5] * 8, long_factor=[2.0 + pair for pair in range(8)]),
    },
}

_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 64}
_GROUPED = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "n_shared_experts": 1, "first_k_dense_replace": 0}
MIXTURES = {
    "granitemoe": {"model_type": "granitemoe", "num_local_experts": 6, "num_experts_per_tok": 2},
    # Its checkpoint holds each expert apart, and expert 10 sorts before expert 2 as text.
    "qwen2_moe": {"model_type": "qwen2_moe", "num_experts": 11, "shared_expert_intermediate_size": 64, **_EXPERTS},
    "glm4_moe": {"model_type": "glm4_moe", **_GROUPED, **_EXPERTS},
    "gpt_oss": {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, **ALTERNATING},
    "gelu_experts": {"model_type": "mixtral", "num_local_experts": 4, "hidden_act": "gelu"},
}

_DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16}
HYBRIDS = {
    "lfm2": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_multiple_of": 64},
    "qwen3_5": {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"], **_DELTA_NET},
    "granite4": {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 64,
        **_MAMBA2,
    },
    "mamba": {"model_type": "mamba", "state_size": 8},
}

# Its last two layers read the keys and values of the first two.
SHARED_CACHE = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 16,
}


def family_model(folder, name, **config) -> Path:
    """Saves a tiny model of one of these families. `config` overrides the family's."""
    return tiny_model(folder, **deepcopy((FAMILIES | ATTENTION_VARIANTS | MIXTURES | HYBRIDS)[name]) | config)
