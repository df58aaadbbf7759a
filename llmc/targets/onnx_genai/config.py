"""`genai_config.json` and the tokenizer's files, which the stock runtime reads from the model's own folder."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from llmc.compiler.ir import Program
from llmc.runtime import text
from llmc.targets.onnx.attention import head_size
from llmc.targets.stock_text import applied_settings, warn_of_differences
from llmc.units import MIB

RUNTIME = "onnxruntime-genai"
MODEL_FILE = "model.onnx"
SEARCH_KEYS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "min_length", "max_length")


def describe_model(program: Program, context: int) -> dict[str, Any]:
    layers = program.find("attention")
    query, key, _ = layers[0].inputs
    cache = {"past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"}
    present = {"present_key_names": "present.%d.key", "present_value_names": "present.%d.value"}
    if any(state.recurrent for node in program.find() for state in node.states):
        cache |= {f"past_{part}_names": f"past.%d.{part}" for part in ("conv", "recurrent")}
        present |= {f"present_{part}_names": f"present.%d.{part}" for part in ("conv", "recurrent")}
    return {
        "type": "decoder",
        "context_length": context,
        "vocab_size": program.vocabulary,
        "decoder": {
            "filename": MODEL_FILE,
            "session_options": {"provider_options": []},
            "hidden_size": program.find("embedding")[0].size,
            "head_size": head_size(layers[0]),
            "num_attention_heads": query.shape[0],
            "num_key_value_heads": key.shape[0],
            "num_hidden_layers": len(layers),
            "inputs": {"input_ids": "input_ids", "attention_mask": "attention_mask", **cache},
            "outputs": {"logits": "logits", **present},
        },
    }


def tokenizer_trial_memory(vocabulary: int) -> int:
    """Returns the memory of the process that tries the tokenizer. Fitted to BPE tokenizers of 300 to 256,000 tokens."""
    return 66 * MIB + 450 * vocabulary


def write_config(bundle: Path, folder: Path, model: dict[str, Any], search_keys: Sequence[str] = SEARCH_KEYS) -> None:
    """Writes the config and the tokenizer's files, and warns where the stock runtime handles text differently."""
    settings = applied_settings(bundle, RUNTIME, (*search_keys, "eos_token_id"))
    ids = {name: settings[name] for name in ("bos_token_id", "eos_token_id") if settings.get(name) not in (None, [])}
    # The runtime masks out pad ids at the end of a batch's row, and its default of 0 is a real token.
    ids["pad_token_id"] = settings.get("pad_token_id", model["vocab_size"] - 1)
    search = {name: settings[name] for name in search_keys if name in settings}
    longest = min(settings.get("max_length", model["context_length"]), model["context_length"])
    search |= {"max_length": longest, "past_present_share_buffer": True}
    config = {"model": ids | model, "search": search}
    (folder / "genai_config.json").write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")
    for name in (text.TOKENIZER_NAME, text.TOKENIZER_CONFIG_NAME, text.CHAT_TEMPLATE_NAME):
        if (bundle / name).exists():
            shutil.copyfile(bundle / name, folder / name)
    if text.Tokenizer.exists(bundle):
        remedy = "Give `apply_chat_template` a simpler one as `template_str`, or format the prompts yourself."
        warn_of_differences(bundle, folder, "onnxruntime_genai", RUNTIME, remedy)
