"""The session that `llmc.load` returns."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from llmc.bundle.folder import BundleFolder, read_json_object
from llmc.errors import InputError
from llmc.runtime.adapters import check_adapter
from llmc.runtime.decoders import Decoder, FlexibleDecoder, StaticDecoder
from llmc.runtime.engines import find_engine, open_engine
from llmc.runtime.generation import Generation, Request
from llmc.runtime.generation_fields import WARNED_OF, active_fields, describe_ignored
from llmc.runtime.logit_processors import ban_processors, bias_processors
from llmc.runtime.placement import choose_device, place_stages
from llmc.runtime.prompts import Prompt, PromptEncoder, TokenIds, is_chat
from llmc.runtime.sampling import Sampler, Sampling
from llmc.runtime.state.saved import Origin
from llmc.runtime.text import GENERATION_CONFIG_NAME, Tools
from llmc.runtime.text.pieces import PieceWriter

log = logging.getLogger("llmc")


def open_session(
    bundle: BundleFolder,
    target: str | None,
    device: str | None,
    threads: int | None,
    offload: int | None,
    static: bool,
    check_files: bool,
) -> Session:
    """Checks the bundle's files, and places its graphs on a device. `llmc.load` describes the arguments."""
    if threads is not None:
        _check_count("threads", threads, least=1)
    target = bundle.target_name(target)
    entry = bundle.manifest.targets[target]
    # Hashing overlaps only the vendor's import: a damaged file could crash an engine that read it.
    with ThreadPoolExecutor(1) as pool:
        checked = pool.submit(bundle.check_files, check_files, target)
        find_engine(entry.engine)
        checked.result()
    engine = open_engine(bundle, target, threads)
    device = choose_device(engine, device)
    devices = place_stages(engine, device, offload)
    flexible = not entry.stages or (
        entry.flexible and engine.runs_flexible_on(device) and offload is None and not static
    )
    decoder = FlexibleDecoder(engine, device) if flexible else StaticDecoder(engine, devices)
    return Session(bundle, target, device, decoder)


class Session:
    """A loaded model with its own KV cache."""

    def __init__(self, bundle: BundleFolder, target: str, device: str, decoder: Decoder) -> None:
        self.bundle = bundle
        self.target = target
        self.device = device
        self.decoder = decoder
        self.context = bundle.manifest.context
        self.vocab_size = bundle.manifest.model.vocab_size
        self.adapters: Sequence[str] = bundle.manifest.adapter_names
        self._prompts = PromptEncoder(bundle.path, self.vocab_size)
        self.tokenizer = self._prompts.tokenizer
        self._defaults = active_fields(read_json_object(bundle.path / GENERATION_CONFIG_NAME))
        if ignored := self._defaults.keys() & WARNED_OF:
            log.warning("%s", describe_ignored(ignored))
        stop_ids = self._defaults.get("eos_token_id", [])
        self.stop_ids = frozenset([stop_ids] if isinstance(stop_ids, int) else stop_ids)
        # A fine-tune often changes the tokenizer's eos_token, and leaves the base model's id in both configs.
        if self.tokenizer and self.tokenizer.eos_id is not None and self.tokenizer.eos_id < self.vocab_size:
            self.stop_ids |= {self.tokenizer.eos_id}

    @property
    def static(self) -> bool:
        """Returns whether the session runs the static graphs, rather than the flexible one."""
        return isinstance(self.decoder, StaticDecoder)

    def logits(self, token_ids: TokenIds, adapter: str | None = None) -> np.ndarray:
        """Returns the float32 logits [len(token_ids), vocab], computed from an empty KV cache."""
        ids = self._prompts.check_ids(token_ids, self.decoder.shapes)
        return self.decoder.logits(ids, len(ids), adapter)

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        stop_ids: Iterable[int] | None = None,
        draft: bool | None = None,
        tools: Tools | None = None,
        adapter: str | None = None,
    ) -> Generation:
        """Streams the reply to raw text, token ids or chat messages. A setting left out takes the model's default.

        stop      strings that end the reply, and are left out of it
        stop_ids  replaces the model's stop tokens; an empty list ignores them
        draft     uses prompt-lookup speculative decoding; on by default when decoding is greedy
        tools     JSON schemas of functions, for the chat template
        adapter   one of `adapters`; None is the base model
        """
        check_adapter(adapter, self.adapters)
        ids = self.encode(prompt, tools=tools, must_fit=True)
        if max_new_tokens is None:
            max_new_tokens = self._default_length(len(ids))
        else:
            _check_count("max_new_tokens", max_new_tokens, least=0)
        stop_ids = (
            self.stop_ids if stop_ids is None else frozenset(self._prompts.check_ids(stop_ids, may_be_empty=True))
        )
        sampling = Sampling.resolve(
            self._defaults,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
        )
        bans = ban_processors(self._defaults, ids, stop_ids, max_new_tokens)
        request = Request(
            prompt=ids,
            max_new_tokens=max_new_tokens,
            stop_ids=stop_ids,
            vocab_size=self.tokenizer.vocab_size if self.tokenizer else self.vocab_size,
            sampler=Sampler(sampling, seed, bias_processors(self._defaults, ids), bans),
            draft=self.decoder.draft_step > 1 and (sampling.temperature == 0 if draft is None else draft),
            next_prompt=self._prompts.next_turn(prompt, tools) if self.decoder.recurs and is_chat(prompt) else (),
            adapter=adapter,
        )
        # A chat reply is decoded as a new text. Any other reply is decoded as a continuation of the prompt.
        writer = PieceWriter(self.tokenizer, self._check_stop_strings(stop), after=[] if is_chat(prompt) else ids)
        return Generation(self.decoder, request, writer)

    def encode(self, prompt: Prompt, *, tools: Tools | None = None, must_fit: bool = False) -> list[int]:
        """Returns the token ids that `generate` would feed. With `must_fit`, it raises if they exceed the KV cache."""
        return self._prompts.encode(prompt, tools, self.decoder.shapes if must_fit else None)

    def prefill(self, prompt: Prompt, adapter: str | None = None) -> None:
        """Runs a prompt into the KV cache, so that later prompts that start with it can skip that part."""
        self.decoder.prefill(self.encode(prompt, must_fit=True), adapter=adapter)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cached tokens and their state to a file, for `restore`."""
        self.decoder.save(Path(path).expanduser(), self._origin())

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the cache by one that `save` wrote from the same bundle and target. Any other file is refused."""
        self.decoder.restore(Path(path).expanduser(), self._origin())

    def reset(self) -> None:
        """Empties the cache. This changes only how long the next prompt takes."""
        self.decoder.forget()

    def close(self) -> None:
        """Releases the graphs and the cache."""
        self.decoder.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _default_length(self, prompt_tokens: int) -> int | None:
        """Returns the most new tokens that the model's generation config allows, if it sets a limit."""
        if "max_new_tokens" in self._defaults or "max_length" not in self._defaults:
            return self._defaults.get("max_new_tokens")
        if (longest := self._defaults["max_length"]) > prompt_tokens:
            return longest - prompt_tokens
        log.warning(
            "The prompt has already reached the model's max_length of %d, so that limit is not applied.", longest
        )
        return None

    def _origin(self) -> Origin:
        hashes = sorted(entry.sha256 for entry in self.bundle.files(self.target).values())
        files = hashlib.sha256("".join(hashes).encode()).hexdigest()
        return Origin(self.bundle.manifest.model.name, self.target, "static" if self.static else "flexible", files)

    def _check_stop_strings(self, stop: str | Sequence[str] | None) -> list[str]:
        given = (self._defaults.get("stop_strings") or []) if stop is None else stop
        strings: list[Any] = list(given) if isinstance(given, list | tuple | set) else [given]
        if not all(isinstance(string, str) and string for string in strings):
            raise InputError(f"Each stop string must be text of at least one character, not {given!r}.")
        if strings:
            self._prompts.require_tokenizer()
        return strings


def _check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
