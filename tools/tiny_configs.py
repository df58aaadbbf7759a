"""Shrinks the default config of any causal LM type, keeping every kind of layer that it has."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

VOCABULARY, WINDOW, LAYERS = 320, 6, 4

# The first pattern that matches a whole field name gives its value. A field that is 0 or None by default stays so.
SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|(input_|output_)?embedding_size|word_embed_proj_dim": 64,
    r"(num_|n_|encoder_|decoder_)(hidden_|encoder_|decoder_)?layers?|depth|num_blocks": LAYERS,
    r".*(key_value|kv)_heads": 2,
    r".*(attention|num|n)_heads?": 4,
    r"(qk_rope|qk_nope)_head_dim|rotary_dim": 8,
    r".*head_dim|d_head|dim_head|kv_channels|attention_head_size": 16,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_inner|n_inner|dff|d_ff|dim_ff": 96,
    r".*lora_rank|hidden_size_per_layer_input|laurel_rank": 16,
    r".*experts_per_tok.*|moe_topk|top_k_experts|moe_k|moe_top_k": 2,
    r"(moe_num|num|n)_(local_|routed_)?experts": 4,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|num_kv_shared_layers": 1,
    r"sliding_window(_size)?|window_size|attention_chunk_size|local_attention|attention_window_size": WINDOW,
    r"(original_)?max_position_embeddings|n_positions|max_seq_len|max_target_positions": 256,
}

# What the rules cannot guess. `text_config` and the like take a dict of their own.
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}  # the default has none, and every release has
_SHARED_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
_WITHIN_A_CHUNK = {"attention_chunk_size": 64}  # as with the released models, the context must fit in one
_SECTIONS = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
TWEAKS: dict[str, dict[str, Any]] = {
    "blt": {"encoder_hash_byte_group_vocab": 64}
    | {part: {"hidden_size_global": 64} for part in ("encoder_config", "decoder_config")},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _SECTIONS}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": _EXPERTS,
    "dots3_note": {
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {"adapter_input_size": 64, "adapter_out_dim": 64, "downsample_hidden_size": 8},
    },
    "gemma3n_text": _SHARED_KEYS,
    "gemma4": {"text_config": _SHARED_KEYS},
    "gemma4_text": _SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16, "num_experts": 4, "moe_topk": 2},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "kv_source_layers": None,
        "index_num_heads": 2,
    },
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "llama4": {"text_config": _WITHIN_A_CHUNK},
    "llama4_text": _WITHIN_A_CHUNK,
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 16},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"n_groups": 1},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"axial_pos_embds_dim": (16, 48), "axial_pos_shape": (16, 16)},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
}


def tiny_config(model_type: str) -> PreTrainedConfig:
    kind = CONFIG_MAPPING[model_type]
    return kind(**_merged(_shrunk(kind()), TWEAKS.get(model_type, {})))


def _merged(settings: dict[str, Any], tweaks: dict[str, Any]) -> dict[str, Any]:
    nested = {key for key, value in tweaks.items() if isinstance(value, dict) and isinstance(settings.get(key), dict)}
    return settings | tweaks | {key: _merged(settings[key], tweaks[key]) for key in nested}


def _shrunk(config: PreTrainedConfig) -> dict[str, Any]:
    fields = {field.name: config.attribute_map.get(field.name, field.name) for field in dataclasses.fields(config)}
    values = {name: vars(config).get(stored_as) for name, stored_as in fields.items()}
    settings = _one_layer_of_each_kind(config, values)
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(value) | ({"model_type": value.model_type} if value.model_type else {})
        elif name == "is_decoder":
            settings[name] = True
        elif type(value) is int and re.fullmatch(r".*token_(id|index)", name):
            settings[name] = value if value < VOCABULARY else VOCABULARY - 1 - value % 19
        elif name == "eos_token_id" and isinstance(value, list):
            settings[name] = VOCABULARY - 1
        elif type(value) is int and value > 0:
            size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
            if size is not None:
                settings[name] = size if "vocab" in name else min(size, value)
    if "num_key_value_heads" in settings and values["num_key_value_heads"] == values.get("num_attention_heads"):
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    return settings


def _one_layer_of_each_kind(config: PreTrainedConfig, values: dict[str, Any]) -> dict[str, Any]:
    """Cuts the lists that have an entry for each layer, so that a hybrid does not pass for a plain decoder."""
    count = getattr(config, "num_hidden_layers", None)
    lists = {name: value for name, value in values.items() if isinstance(value, list | tuple) and len(value) == count}
    if not lists:
        return {}
    kinds = {repr([items[layer] for items in lists.values()]): layer for layer in reversed(range(count))}
    chosen = (sorted(kinds.values()) * LAYERS)[:LAYERS]
    return {name: [items[layer] for layer in chosen] for name, items in lists.items()}
