"""Tiny seeded transformers models, and what transformers computes for them."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

logging.disable_progress_bar()

TOKENIZER_SIZE = 300
BOS_ID, EOS_ID = 298, 299  # token 0 is "!", an ordinary token
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role[0] }}:{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

TINY_CONFIG = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": BOS_ID,
    "eos_token_id": EOS_ID,
    "pad_token_id": None,
}


def tiny_model(folder, model_type="llama", *, seed=0, dtype=torch.float32, **config) -> Path:
    """Saves a model and its tokenizer. `config` overrides TINY_CONFIG, whose sizes apply where the family has them."""
    family = AutoConfig.for_model(model_type)
    settings = {key: value for key, value in TINY_CONFIG.items() if hasattr(family, key)}
    if "head_dim" in family.to_dict():
        sizes = TINY_CONFIG | config
        settings["head_dim"] = sizes["hidden_size"] // sizes["num_attention_heads"]
    settings = {family.attribute_map.get(key, key): value for key, value in (settings | config).items()}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings), dtype=torch.float32)
        _perturb(model)
    model.to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """256 bytes, 42 merges, `<s>` and `</s>`. It adds no start token to raw text."""
    merges = [("Ġ", letter) for letter in "tahiswocbfmp"] + [(a, b) for a in "thnrsl" for b in "aeiou"]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def reference_logits(folder, ids) -> np.ndarray:
    """float32 [len(ids), vocab] from transformers with eager attention."""
    files = tuple(sorted((file.name, file.stat().st_mtime_ns) for file in Path(folder).iterdir()))
    with torch.no_grad():
        tokens = torch.tensor([[int(token) for token in ids]])
        return _reference_model(str(folder), files)(tokens, use_cache=False).logits[0].numpy()


def reference_greedy(folder, ids, count, *, stop_ids=(EOS_ID,), vocab_size=TOKENIZER_SIZE) -> list[int]:
    """Up to `count` greedy tokens out of the first `vocab_size`, without the stop token."""
    reply = []
    while len(reply) < count:
        token = int(reference_logits(folder, [*ids, *reply])[-1, :vocab_size].argmax())
        if token in stop_ids:
            break
        reply.append(token)
    return reply


@lru_cache(maxsize=4)
def _reference_model(folder, files):
    """`files` is in the key so that a folder that was rewritten is read again."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def _perturb(model):
    """Unit-scale projections keep attention far from flat. Norms and biases move too, so a dropped one shows.

    Attention sinks are spread from 0 to 3, so that they take a large share that differs from head to head. Recurrent
    states decay slowly, so that they last for many tokens.
    """
    width = model.get_input_embeddings().weight.shape[1]
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, -2)
        elif parameter.ndim == 3 and parameter.shape[1] == 1:
            parameter.normal_(0, parameter.shape[2] ** -0.5)
        elif parameter.ndim >= 2:
            parameter.normal_(0, width**-0.5)
        elif name.endswith(".sinks"):
            parameter.copy_(torch.linspace(0, 3, len(parameter))[torch.randperm(len(parameter))])
        else:
            parameter.add_(0.2 * torch.randn_like(parameter))
