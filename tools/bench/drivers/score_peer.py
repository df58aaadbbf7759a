"""Prints KL and top-1 agreement of a peer's export against transformers in float32: MODEL FOLDER TEXT."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

model, folder, text = map(Path, sys.argv[1:])
windows = np.array(AutoTokenizer.from_pretrained(model).encode(text.read_text()[:60_000], add_special_tokens=False))
windows = windows[: 8 * 512].reshape(8, 512)

if (folder / "genai_config.json").exists():
    import onnxruntime_genai as genai

    peer = genai.Model(str(folder))

    def peer_logits(ids: np.ndarray) -> torch.Tensor:
        parameters = genai.GeneratorParams(peer)
        parameters.set_search_options(max_length=1024)
        generator = genai.Generator(peer, parameters)
        generator.append_tokens(ids.tolist())
        return torch.tensor(generator.get_output("logits")[0])
elif (folder / "model.gguf").exists():
    from llama_cpp import Llama

    peer = Llama(str(folder / "model.gguf"), n_ctx=512, logits_all=True, flash_attn=True, verbose=False)

    def peer_logits(ids: np.ndarray) -> torch.Tensor:
        peer.reset()
        peer.eval(ids.tolist())
        return torch.tensor(peer.scores[: len(ids)])
elif (folder / "model.pte").exists():
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
    from executorch.extension.pybindings import portable_lib
    from executorch.kernels import quantized  # noqa: F401

    peer = portable_lib._load_for_executorch(str(folder / "model.pte"))

    def peer_logits(ids: np.ndarray) -> torch.Tensor:
        """A call gives only its last token's logits."""
        steps = ([torch.tensor([[token]]), torch.tensor([position])] for position, token in enumerate(ids))
        return torch.stack([peer.forward(inputs)[0].flatten() for inputs in steps])
else:
    from optimum.intel import OVModelForCausalLM

    peer = OVModelForCausalLM.from_pretrained(folder)

    def peer_logits(ids: np.ndarray) -> torch.Tensor:
        return peer(torch.tensor(ids)[None], attention_mask=torch.ones(1, len(ids), dtype=torch.int64)).logits[0]


reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
divergences, agreements = [], []
with torch.no_grad():
    for ids in windows:
        expected, found = reference(torch.tensor(ids)[None]).logits[0].log_softmax(-1), peer_logits(ids).log_softmax(-1)
        divergences.append(float((expected.exp() * (expected - found)).sum(-1).mean()))
        agreements.append(float((expected.argmax(-1) == found.argmax(-1)).float().mean()))
print(json.dumps({"kl": np.mean(divergences), "top1": np.mean(agreements)}))
