"""A model of what `mtk_llama_executor_runner` does with a `mediatek` folder. It knows nothing but that folder."""

import re
import shutil
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from pytorch_tokenizers.pytorch_tokenizers_cpp import HFTokenizer

from llmc.runtime.engines.executorch import bindings

# Every flag that the runner defines. It exits on any other.
FLAGS = {
    *("prompt_token_batch_size", "cache_size", "hidden_size", "num_head", "num_layer", "head_dim", "window_size"),
    *("max_token_length", "partial_rotary_factor", "rot_emb_base", "input_type", "output_type", "cache_type"),
    *("mask_type", "rot_emb_type", "token_embedding_path", "prompt_model_paths", "gen_model_paths"),
    *("model_package_paths", "tokenizer_path", "tokenizer_type", "vocab_size", "bos_token", "eos_token"),
    *("max_response", "prompt_file"),
}


def launch(folder, *arguments):
    """Runs the launch script in a real shell. Returns the flags that the runner gets, and its prompt file's text."""
    with tempfile.TemporaryDirectory(prefix="a phone ") as scratch:
        script = shutil.copy(Path(folder) / "run.sh", scratch)
        Path(scratch, "mtk_llama_executor_runner").write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
        lines = subprocess.run(["sh", script, *arguments], capture_output=True, text=True, check=True).stdout
        flags = dict(line.removeprefix("--").split("=", 1) for line in lines.splitlines())
        prompt = Path(scratch, flags["prompt_file"])
        return flags, prompt.read_bytes().decode() if prompt.exists() else None


class Runner:
    def __init__(self, folder):
        self.folder, (self.flags, _) = Path(folder), launch(folder, "Hello")
        assert self.flags.keys() <= FLAGS
        assert {self.flags[f"{port}_type"] for port in ("input", "output", "cache", "mask", "rot_emb")} == {"fp32"}
        self.batch, self.cache, self.window, self.longest = (
            int(self.flags[name])
            for name in ("prompt_token_batch_size", "cache_size", "window_size", "max_token_length")
        )
        table = np.memmap(self.folder / self.flags["token_embedding_path"], np.float32, "r")
        self.table = table.reshape(-1, int(self.flags["hidden_size"]))
        paths = self.flags["model_package_paths"].split(",")
        self.chunks = [bindings._load_for_executorch(str(self.folder / path)) for path in paths]
        self.cache_count = 2 * int(self.flags["num_layer"]) // len(paths)

    def tokenizer(self):
        assert self.flags["tokenizer_type"] == "hf"
        tokenizer = HFTokenizer()
        tokenizer.load(str(self.folder / self.flags["tokenizer_path"]))
        return tokenizer

    def prefill(self, ids):
        """Returns the logits of every token. What does not fill a step goes first."""
        self.seen, self.caches = 0, {}
        edges = [0, *range(len(ids) % self.batch or self.batch, len(ids) + 1, self.batch)]
        return np.concatenate([self._step(ids[a:b], self.batch) for a, b in pairwise(edges)])

    def decode(self, token):
        return self._step([token], 1)[0]

    def reply(self, logits, most):
        """Returns the greedy tokens that follow a prompt, whose last logits are given."""
        tokenizer, tokens = self.tokenizer(), []
        while (token := int(logits[: tokenizer.vocab_size()].argmax())) != tokenizer.eos_tok():
            tokens.append(token)
            if len(tokens) == most or self.seen == self.longest:
                break
            logits = self.decode(token)
        return tokens

    def _step(self, ids, size):
        assert self.seen + size <= self.longest
        pad = size - len(ids)
        x = torch.tensor(self.table[[0] * pad + list(ids)])[None]
        masks = [self._mask(size, pad, window) for window in ([0, self.window] if self.window else [0])]
        given = [*masks, self._rotary(size, pad)]
        for number, chunk in enumerate(self.chunks):
            method = next(name for name in chunk.method_names() if int(re.search(r"(\d+)t\d+c", name)[1]) == size)
            meta, first = chunk.method_meta(method), 1 + len(given)
            assert (meta.num_inputs(), meta.num_outputs()) == (first + self.cache_count, 1 + self.cache_count)
            shape = meta.input_tensor_meta(first).sizes()
            inputs = [x, *given, *self.caches.get(number, [torch.zeros(shape)] * self.cache_count)]
            assert [tuple(item.shape) for item in inputs] == [
                meta.input_tensor_meta(index).sizes() for index in range(len(inputs))
            ]
            x, *self.caches[number] = chunk.run_method(method, inputs)
            for cache in self.caches[number]:
                cache[:, :, self.cache - size : self.cache - size + pad] = 0
        self.seen += len(ids)
        return x[0, pad:].numpy()

    def _mask(self, size, pad, window):
        column, own = torch.arange(self.cache + size), self.cache + torch.arange(size)[:, None]
        visible = (column <= own) & (column >= self.cache - self.seen + pad) & (own - column < (window or len(column)))
        return torch.where(visible, 0.0, -100.0)[None, None]

    def _rotary(self, size, pad):
        width = int(int(self.flags["head_dim"]) * float(self.flags["partial_rotary_factor"]))
        frequencies = float(self.flags["rot_emb_base"]) ** -(torch.arange(0, width, 2) / width)
        angles = ((torch.arange(size) + self.seen - pad)[:, None] * frequencies).repeat(1, 2)
        return torch.stack([angles.cos(), angles.sin()])[None]


def mean_kl(expected, actual):
    expected, actual = (torch.as_tensor(logits).log_softmax(-1) for logits in (expected, actual))
    return float((expected.exp() * (expected - actual)).sum(-1).mean())
