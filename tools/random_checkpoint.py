"""Writes a seeded random checkpoint with the sizes of a public model, a few megabytes at a time.

    python tools/random_checkpoint.py llama-3.2-3b /tmp/3b
    python tools/random_checkpoint.py llama-3.1-8b /tmp/8b --layers 2
    python tools/random_checkpoint.py qwen3-1.7b /tmp/qwen3 --config-only
    python tools/random_checkpoint.py Qwen3-30B-A3B/config.json /tmp/moe --layers 2

Such a model says nothing sensible, but costs the same time and memory to export as the real one.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import re
import zlib
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from statistics import NormalDist
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SHARD_BYTES = 2_000_000_000
TILE = 1 << 20
SPECIAL_ROWS = 256

_SIZE_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def _config(model_type: str, sizes: tuple[int, ...], **rest: Any) -> dict[str, Any]:
    return {
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "model_type": model_type,
        **dict(zip(_SIZE_KEYS, sizes, strict=True)),
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        **rest,
    }


def _llama3(rope_factor: float) -> dict[str, Any]:
    return {
        "vocab_size": 128256,
        "bos_token_id": 128000,
        "eos_token_id": [128001, 128008, 128009],
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


_QWEN3 = {
    "vocab_size": 151936,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
}
_SMOLLM2 = {
    "vocab_size": 49152,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000.0,
}
_GEMMA = {"vocab_size": 262144, "max_position_embeddings": 32768, "sliding_window": 512}
_GEMMA4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
}
_QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 248320,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    **{f"linear_num_{part}_heads": 16 for part in ("key", "value")},
    **{f"linear_{part}_head_dim": 128 for part in ("key", "value")},
}
_QWEN3_EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
_GRANITE_EXPERTS = {
    "architectures": ["GraniteMoeForCausalLM"],
    "vocab_size": 49155,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 131072,
}
_LFM2 = {
    "vocab_size": 65536,
    "max_position_embeddings": 128000,
    "layer_types": ["full_attention" if layer in (2, 5, 8, 10, 12, 14) else "conv" for layer in range(16)],
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 201088,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "mxfp4"},
}
_NORMS_ADD_ONE = ("gemma2", "gemma3_text", "qwen3_5", "qwen3_next")

CONFIGS = {
    "granite-3.1-1b-a400m": _config("granitemoe", (1024, 512, 24, 16, 8, 64), **_GRANITE_EXPERTS),
    "gpt-oss-20b": _config("gpt_oss", (2880, 2880, 24, 64, 8, 64), **_GPT_OSS),
    "lfm2-1.2b": _config("lfm2", (2048, 12288, 16, 32, 8, 64), **_LFM2),
    "llama-3.2-1b": _config("llama", (2048, 8192, 16, 32, 8, 64), **_llama3(32.0)),
    "llama-3.2-3b": _config("llama", (3072, 8192, 28, 24, 8, 128), **_llama3(32.0)),
    "llama-3.1-8b": _config("llama", (4096, 14336, 32, 32, 8, 128), **_llama3(8.0), tie_word_embeddings=False),
    "qwen3-0.6b": _config("qwen3", (1024, 3072, 28, 16, 8, 128), **_QWEN3),
    "qwen3-1.7b": _config("qwen3", (2048, 6144, 28, 16, 8, 128), **_QWEN3),
    "qwen3-30b-a3b": _config("qwen3_moe", (2048, 6144, 48, 32, 4, 128), **_QWEN3, **_QWEN3_EXPERTS),
    "qwen3.5-0.8b": _config("qwen3_5_text", (1024, 3584, 24, 8, 2, 256), **_QWEN3_5),
    "smollm2-135m": _config("llama", (576, 1536, 30, 9, 3, 64), **_SMOLLM2),
    "gemma-3-1b": _config("gemma3_text", (1152, 6912, 26, 4, 1, 256), **_GEMMA, architectures=["Gemma3ForCausalLM"]),
    "gemma-4-e2b": _config("gemma4_text", (1536, 6144, 35, 8, 1, 256), **_GEMMA, **_GEMMA4),
}

# By place among the last 256 rows of the vocabulary, as in Llama 3.
_SPECIAL_TOKENS = {
    0: "<|begin_of_text|>",
    1: "<|end_of_text|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
}
_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|start_header_id|>{{ message['role'] }}<|end_header_id|>\n\n{{ message['content'] | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)


class Weight(NamedTuple):
    name: str
    shape: tuple[int, ...]
    deviation: float
    mean: float = 0.0
    byte_range: tuple[int, int] | None = None  # if set, it holds bytes that are uniform in this range, not bfloat16

    @property
    def nbytes(self) -> int:
        return (1 if self.byte_range else 2) * math.prod(self.shape)


def list_weights(config: dict[str, Any]) -> list[Weight]:
    """Each product keeps its input's scale, and each layer adds little to the residual, so nothing overflows."""
    if config["model_type"] not in ("llama", "qwen3") or not config.keys() >= {*_SIZE_KEYS, "tie_word_embeddings"}:
        return _weights_in_transformers(config)
    hidden, inner, _, heads, kv_heads, head_size = (config[key] for key in _SIZE_KEYS)

    def linear(name: str, rows: int, columns: int, gain: float = 1.0) -> Weight:
        return Weight(f"{name}.weight", (rows, columns), gain / math.sqrt(columns))

    def norm(name: str, size: int = hidden) -> Weight:
        return Weight(f"{name}.weight", (size,), 0.1, 1.0)

    weights = [linear("model.embed_tokens", config["vocab_size"], hidden, 2.0)]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        weights += [
            norm(f"{layer}.input_layernorm"),
            linear(f"{layer}.self_attn.q_proj", heads * head_size, hidden),
            linear(f"{layer}.self_attn.k_proj", kv_heads * head_size, hidden),
            linear(f"{layer}.self_attn.v_proj", kv_heads * head_size, hidden),
            linear(f"{layer}.self_attn.o_proj", hidden, heads * head_size, 0.5),
            norm(f"{layer}.post_attention_layernorm"),
            linear(f"{layer}.mlp.gate_proj", inner, hidden),
            linear(f"{layer}.mlp.up_proj", inner, hidden),
            linear(f"{layer}.mlp.down_proj", hidden, inner, 0.5),
        ]
        if config["model_type"] == "qwen3":
            weights += [norm(f"{layer}.self_attn.{name}", head_size) for name in ("q_norm", "k_norm")]
    weights.append(norm("model.norm"))
    if not config["tie_word_embeddings"]:
        weights.append(linear("lm_head", config["vocab_size"], hidden, 2.0))
    return weights


def _weights_in_transformers(config: dict[str, Any]) -> list[Weight]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    gain = 0.0 if config["model_type"].startswith(_NORMS_ADD_ONE) else 1.0

    def spread(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
        if name.endswith("A_log"):  # a slow decay, so that a recurrent state lasts
            return 0.5, -3.0
        if name.endswith(("bias", "sinks")):
            return 0.1, 0.0
        return (shape[-1] ** -0.5, 0.0) if len(shape) > 1 else (0.1, 1.0 if "linear_attn" in name else gain)

    tensors = {
        id(tensor): (name, tuple(tensor.shape)) for name, tensor in reversed(model.state_dict(keep_vars=True).items())
    }
    weights = [Weight(name, shape, *spread(name, shape)) for name, shape in reversed(tensors.values())]
    return [part for weight in weights for part in _in_mxfp4(weight)] if "quantization_config" in config else weights


def _in_mxfp4(weight: Weight) -> list[Weight]:
    """Returns a stack of experts as gpt-oss's files hold it, and any other weight as it is."""
    if len(weight.shape) != 3:
        return [weight]
    experts, inputs, outputs = weight.shape
    exponent = 127 + round(math.log2(inputs**-0.5 / 3))  # random 4-bit floats have a deviation of about 3
    return [
        Weight(f"{weight.name}_blocks", (experts, outputs, inputs // 32, 16), 0, byte_range=(0, 256)),
        Weight(f"{weight.name}_scales", (experts, outputs, inputs // 32), 0, byte_range=(exponent - 1, exponent + 1)),
    ]


def read_config(path: Path) -> dict[str, Any]:
    """Returns the language model's part of a config.json, as a float model unless it is in MXFP4."""
    from transformers import PreTrainedConfig

    config, _ = PreTrainedConfig.get_config_dict(path)
    text = {key: config[key] for key in ("tie_word_embeddings",) if key in config} | config.get("text_config", config)
    if text.get("quantization_config", {}).get("quant_method") != "mxfp4":
        text.pop("quantization_config", None)
    return {key: value for key, value in text.items() if key not in ("auto_map", "_commit_hash")}


def with_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    """Returns the config at another depth. Gemma 4's per-layer table keeps its size: each layer gets more."""
    changed = config | {"num_hidden_layers": layers}
    for key, value in config.items():  # one entry for each layer, as in `layer_types`
        if (
            isinstance(value, list | str)
            and len(value) == config["num_hidden_layers"]
            and re.search("layer|pattern", key)
        ):
            changed[key] = (value * layers)[:layers]
    if "hidden_size_per_layer_input" in config:
        width = config["hidden_size_per_layer_input"] * config["num_hidden_layers"] // layers
        kinds = ["sliding_attention"] * (layers - 1) + ["full_attention"]
        changed |= {"hidden_size_per_layer_input": width, "layer_types": kinds, "num_kv_shared_layers": 0}
    return changed


def write_config(folder: Path, config: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_json(folder / "config.json", config)


def write_checkpoint(folder: Path, config: dict[str, Any], seed: int = 0, shard_bytes: int = SHARD_BYTES) -> None:
    first_special = config["vocab_size"] - SPECIAL_ROWS
    ids = {"bos_token_id": first_special, "eos_token_id": [first_special + place for place in (1, 8, 9)]}
    write_config(folder, config | ids)
    _write_json(folder / "generation_config.json", ids)
    _write_tokenizer(folder, first_special)
    shards: list[list[Weight]] = [[]]
    for weight in list_weights(config):
        if shards[-1] and sum(held.nbytes for held in shards[-1]) + weight.nbytes > shard_bytes:
            shards.append([])
        shards[-1].append(weight)
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        with (folder / name).open("wb") as file:
            _write_shard(file, shard, seed)
        homes |= {weight.name: name for weight in shard}
    total = sum(weight.nbytes for shard in shards for weight in shard)
    _write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": homes})


def _write_shard(file: BinaryIO, weights: list[Weight], seed: int) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for weight in weights:
        dtype = "U8" if weight.byte_range else "BF16"
        header[weight.name] = {"dtype": dtype, "shape": weight.shape, "data_offsets": [end, end + weight.nbytes]}
        end += weight.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for weight in weights:
        # Seeded by name, so that a model cut to fewer layers is a part of the whole one.
        generator = np.random.default_rng([seed, zlib.crc32(weight.name.encode())])
        if weight.byte_range:
            for start in range(0, weight.nbytes, TILE):
                file.write(generator.integers(*weight.byte_range, min(TILE, weight.nbytes - start), np.uint8).data)
            continue
        floats = (_normal_quantiles() * weight.deviation + weight.mean).astype(np.float32)
        as_bf16 = ((floats.view(np.uint32) + 0x8000) >> 16).astype("<u2")
        for start in range(0, weight.nbytes // 2, TILE):
            count = min(TILE, weight.nbytes // 2 - start)
            picks = generator.bit_generator.random_raw(-(-count // 4)).view(np.uint16)[:count]
            file.write(as_bf16.take(picks).data)


@cache
def _normal_quantiles() -> np.ndarray:
    """Looking 16 random bits up in this table is much cheaper than drawing and rounding a normal value."""
    normal = NormalDist()
    return np.array([normal.inv_cdf((index + 0.5) / 65536) for index in range(65536)])


def _write_tokenizer(folder: Path, size: int) -> None:
    """A byte-level BPE of `size` tokens, learned from Python's own help text, and then the special tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=min(size, 6000), initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(topics.values(), trainer)
    learned = json.loads(tokenizer.to_str())["model"]
    vocabulary, merges = learned["vocab"], [tuple(pair) for pair in learned["merges"]]
    # Pairs of words fill the rest: every row then decodes, and the tokenizer is as large as a real one.
    words = [token for token in vocabulary if token.startswith("Ġ") and token[1:].isascii() and token[1:].isalpha()]
    for pair in itertools.islice(itertools.product(words, repeat=2), size - len(vocabulary)):
        vocabulary["".join(pair)] = len(vocabulary)
        merges.append(pair)
    tokenizer.model = models.BPE(vocabulary, merges)
    tokenizer.add_special_tokens([_SPECIAL_TOKENS.get(place, f"<|reserved_{place}|>") for place in range(SPECIAL_ROWS)])
    start = _SPECIAL_TOKENS[0]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"{start} $A", special_tokens=[(start, size)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": start,
        "eos_token": _SPECIAL_TOKENS[9],
        "chat_template": _CHAT_TEMPLATE,
    }
    _write_json(folder / "tokenizer_config.json", settings)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"a config.json, or one of {', '.join(CONFIGS)}")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--layers", type=int, help="this many layers, in place of the model's own number")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config-only", action="store_true", help="write only config.json, enough for a dry run")
    options = parser.parse_args(arguments)
    if options.model.lower() in CONFIGS:
        config = dict(CONFIGS[options.model.lower()])
    elif Path(options.model).is_file():
        config = read_config(Path(options.model))
    else:
        parser.error(f"{options.model} is neither a config.json nor one of {', '.join(CONFIGS)}")
    if options.layers is not None:
        if options.layers < 1:
            parser.error("--layers must be at least 1")
        config = with_layers(config, options.layers)
    if options.seed < 0:
        parser.error("--seed must not be negative")
    if options.folder.is_file() or any(options.folder.glob("*")):
        parser.error(f"{options.folder} is not an empty folder, and could hold a real checkpoint")
    if options.config_only:
        write_config(options.folder, config)
    else:
        write_checkpoint(options.folder, config, options.seed)


if __name__ == "__main__":
    main()
