"""The session that `llmc.load` returns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from typing import Any

import numpy as np

from llmc.bundle.folder import BundleFolder, read_json_object
from llmc.errors import InputError
from llmc.runtime.decoders import Decoder, FlexibleDecoder, StaticDecoder
from llmc.runtime.engines import find_engine, open_engine
from llmc.runtime.generation import Generation, Request
from llmc.runtime.placement import choose_device, place_stages
from llmc.runtime.sampling import Sampler, Sampling
from llmc.runtime.text import GENERATION_CONFIG_NAME, Messages, Tokenizer
from llmc.runtime.text.pieces import PieceWriter
from llmc.runtime.windows import check_fits

TokenIds = Sequence[int] | np.ndarray
Prompt = str | TokenIds | Messages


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
    flexible = not entry.stages or (entry.flexible and device == "cpu" and not static)
    return Session(bundle, target, device, FlexibleDecoder(engine) if flexible else StaticDecoder(engine, devices))


class Session:
    """A loaded model with a cache of its own."""

    def __init__(self, bundle: BundleFolder, target: str, device: str, decoder: Decoder) -> None:
        self.bundle = bundle
        self.target = target
        self.device = device
        self.decoder = decoder
        self.context = bundle.manifest.context
        self.vocab_size = bundle.manifest.model.vocab_size
        self.tokenizer = Tokenizer(bundle.path) if Tokenizer.exists(bundle.path) else None
        self._defaults = read_json_object(bundle.path / GENERATION_CONFIG_NAME)
        stop_ids = self._defaults.get("eos_token_id")
        self.stop_ids = frozenset([stop_ids] if isinstance(stop_ids, int) else stop_ids or [])

    @property
    def static(self) -> bool:
        """Whether the static graphs are what runs."""
        return isinstance(self.decoder, StaticDecoder)

    def logits(self, token_ids: TokenIds) -> np.ndarray:
        """float32 [len(token_ids), vocab], from an empty cache."""
        ids = self._check_ids(token_ids)
        check_fits(self.decoder.shapes, len(ids))
        return self.decoder.logits(ids, len(ids))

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
    ) -> Generation:
        """Streams the reply to raw text, token ids or chat messages. A setting left out takes the model's default.

        stop      strings that end the reply, and are left out of it
        stop_ids  replaces the model's stop tokens; an empty list ignores them
        draft     guesses runs of tokens from the text so far and checks them in one step; by default when greedy
        """
        ids = self.encode(prompt)
        check_fits(self.decoder.shapes, len(ids))
        if max_new_tokens is not None:
            _check_count("max_new_tokens", max_new_tokens, least=0)
        sampling = Sampling.resolve(
            self._defaults,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
        )
        request = Request(
            prompt=ids,
            max_new_tokens=max_new_tokens,
            stop_ids=self.stop_ids if stop_ids is None else frozenset(self._check_ids(stop_ids, may_be_empty=True)),
            vocab_size=self.tokenizer.vocab_size if self.tokenizer else self.vocab_size,
            sampler=Sampler(sampling, seed),
            draft=self.decoder.draft_step > 1 and (sampling.temperature == 0 if draft is None else draft),
        )
        return Generation(self.decoder, request, PieceWriter(self.tokenizer, self._check_stop_strings(stop)))

    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids that `generate` feeds for a prompt."""
        ids: Any = prompt
        if isinstance(prompt, str):
            ids = self._require_tokenizer().encode_prompt(prompt)
        elif isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt):
            ids = self._require_tokenizer().encode_chat(ids)
        return self._check_ids(ids)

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

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{self.bundle.path} has no tokenizer, so it takes no text. "
                "Give token ids from Python, or export from a folder that holds the tokenizer's files."
            )
        return self.tokenizer

    def _check_ids(self, given: Any, may_be_empty: bool = False) -> list[int]:
        ids = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Iterable):
            raise InputError(f"Expected a list of token ids, not {type(given).__name__}.")
        ids = list(ids)
        if not ids and not may_be_empty:
            raise InputError("The prompt is empty. Give at least one token.")
        for token in ids:
            if not isinstance(token, int | np.integer) or isinstance(token, bool) or not 0 <= token < self.vocab_size:
                raise InputError(
                    f"{token!r:.60} is not a token id of this model. "
                    f"Give a flat list of whole numbers from 0 to {self.vocab_size - 1}."
                )
        return [int(token) for token in ids]

    def _check_stop_strings(self, stop: str | Sequence[str] | None) -> list[str]:
        given = (self._defaults.get("stop_strings") or []) if stop is None else stop
        strings: list[Any] = list(given) if isinstance(given, list | tuple | set) else [given]
        if not all(isinstance(string, str) and string for string in strings):
            raise InputError(f"Each stop string must be text of at least one character, not {given!r}.")
        if strings:
            self._require_tokenizer()
        return strings


def _check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
