"""The session that `llmc.load` returns."""

from __future__ import annotations

import hashlib
import logging
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from llmc.bundle.folder import BundleFolder, read_json_object
from llmc.errors import InputError
from llmc.runtime.adapters import check_adapter
from llmc.runtime.constraints import ConstraintCompiler
from llmc.runtime.decoders import Decoder, FlexibleDecoder, StaticDecoder
from llmc.runtime.draft_model import ModelDrafter
from llmc.runtime.drafting import Drafter
from llmc.runtime.engines import find_engine, open_engine
from llmc.runtime.generation import Generation, Request
from llmc.runtime.generation_fields import WARNED_OF, active_fields, describe_ignored
from llmc.runtime.logit_processors import ban_processors, bias_processors, caller_processors
from llmc.runtime.placement import choose_device, place_stages
from llmc.runtime.prompts import Prompt, PromptEncoder, TokenIds, is_chat
from llmc.runtime.reply_form import ToolChoice, allowed_replies, chat_reply_form
from llmc.runtime.sampling import Sampler, Sampling
from llmc.runtime.scoring import PromptScorer
from llmc.runtime.state.saved import Origin
from llmc.runtime.text import GENERATION_CONFIG_NAME, ChatOptions, Documents, Tools
from llmc.runtime.text.pieces import Piece, PieceWriter

log = logging.getLogger("llmc")

MAX_PENALTY = 2  # as in OpenAI's API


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
    if static and not entry.stages:
        log.warning("--static changes nothing: the %s target has no static graphs.", target)
    decoder = FlexibleDecoder(engine, device) if flexible else StaticDecoder(engine, devices)
    return Session(bundle, target, device, decoder)


class Session:
    """A loaded model with its own KV cache."""

    def __init__(self, bundle: BundleFolder, target: str, device: str, decoder: Decoder) -> None:
        self.bundle = bundle
        self.target = target
        self.device = device
        self.decoder = decoder
        self._draft_decoder: Decoder | None = None
        self.context = bundle.manifest.context
        self.vocab_size = bundle.manifest.model.vocab_size
        self.adapters: Sequence[str] = bundle.manifest.adapter_names
        self._prompts = PromptEncoder(bundle.path, self.vocab_size)
        self.tokenizer = self._prompts.tokenizer
        self._choosable = min(self.tokenizer.vocab_size, self.vocab_size) if self.tokenizer else self.vocab_size
        self._scorer = PromptScorer(decoder, self._choosable)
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
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        logprobs: int | None = None,
        json_schema: Mapping[str, Any] | None = None,
        grammar: str | None = None,
        special_tokens: bool = False,
        repeatable: bool = False,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        documents: Documents | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool | str = False,
        describe_tools: bool = False,
        template: str | None = None,
        adapter: str | None = None,
    ) -> Generation:
        """Streams the reply to raw text, token ids or chat messages. A setting left out takes the model's default.

        stop            strings that end the reply, and are left out of it
        stop_ids        replaces the model's stop tokens; an empty list ignores them
        draft           uses speculative decoding; on by default when decoding is greedy, or with a draft bundle
        logit_bias      numbers to add to the logits, by token id
        logprobs        gives each piece its log-probability, and this many of the likeliest tokens
        json_schema     a schema that the answer must fit
        grammar         a grammar in Lark or GBNF that the answer must fit
        special_tokens  keeps special tokens in the text
        repeatable      reuses less of the KV cache, so that the reply does not depend on earlier calls
        tool_choice     `auto`, `none`, `required`, or the name of the tool to call
        adapter         one of `adapters`; None is the base model

        `encode` describes the keywords for the chat template.
        """
        check_adapter(adapter, self.adapters)
        offered = None if tool_choice == "none" else tools
        chat = ChatOptions(offered, documents, template_args, continue_final_message, describe_tools, template)
        ids, text = self._prompts.encode(prompt, chat, self.decoder.shapes)
        if logprobs is not None:
            _check_count("logprobs", logprobs, least=0)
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
        allowed, parser = allowed_replies(offered, tool_choice, json_schema, grammar), None
        if is_chat(prompt):
            parser, allowed = chat_reply_form(self._prompts.require_tokenizer(), prompt, chat, text, allowed)
        constraint = self._constraints.compile(allowed, stop_ids) if allowed else None
        penalties = (_check_penalty("presence", presence_penalty), _check_penalty("frequency", frequency_penalty))
        biases = [
            *bias_processors(self._defaults, ids),
            *caller_processors(self._check_logit_bias(logit_bias), *penalties, len(ids)),
        ]
        bans = [
            *ban_processors(self._defaults, ids, stop_ids, None if constraint else max_new_tokens),
            *([constraint.mask] if constraint else []),
        ]
        looks_ahead = self.decoder.recurs and not repeatable
        request = Request(
            prompt=ids,
            max_new_tokens=max_new_tokens,
            stop_ids=stop_ids,
            vocab_size=self._choosable,
            sampler=Sampler(sampling, seed, biases, bans),
            drafter=self._drafter(draft, sampling),
            next_prompt=self._prompts.next_turn(prompt, chat) if looks_ahead and is_chat(prompt) else (),
            adapter=adapter,
            logprobs=logprobs,
            constraint=constraint,
            repeatable=repeatable,
        )
        # A new chat message is decoded as a new text. Any other reply is decoded as a continuation of the prompt.
        after = [] if is_chat(prompt) and not chat.continued_field else ids
        writer = PieceWriter(self.tokenizer, self._check_stop_strings(stop), after, special_tokens, parser)
        return Generation(self.decoder, request, writer)

    def encode(
        self,
        prompt: Prompt,
        *,
        tools: Tools | None = None,
        documents: Documents | None = None,
        template_args: Mapping[str, Any] | None = None,
        continue_final_message: bool | str = False,
        describe_tools: bool = False,
        template: str | None = None,
        must_fit: bool = False,
    ) -> list[int]:
        """Returns the token ids that `generate` would feed. With `must_fit`, it raises if they exceed the KV cache.

        tools                   JSON schemas of functions
        documents               objects such as `{"title": ..., "text": ...}`
        template_args           the template's own variables, such as `enable_thinking`
        continue_final_message  leaves the last message open; a string names its field, by default `content`
        describe_tools          puts the tools in the prompt as text, if the template has no place for them
        template                the name of one of the model's other chat templates
        """
        chat = ChatOptions(tools, documents, template_args, continue_final_message, describe_tools, template)
        return self._prompts.encode(prompt, chat, self.decoder.shapes if must_fit else None).ids

    def score(self, prompt: Prompt, logprobs: int = 0, adapter: str | None = None) -> list[Piece]:
        """Returns a piece for each token of the prompt. All but the first have log-probabilities, as in `generate`."""
        _check_count("logprobs", logprobs, least=0)
        ids = self._prompts.encode(prompt, ChatOptions(), self.decoder.shapes, opens_reply=False).ids
        pieces = self._scorer.score(ids, logprobs, adapter)
        writer = PieceWriter(self.tokenizer, (), special_tokens=True)
        return [written for piece in pieces for written in writer.push(piece)] + writer.finish()

    def prefill(self, prompt: Prompt, adapter: str | None = None) -> None:
        """Runs a prompt into the KV cache, so that later prompts that start with it can skip that part."""
        ids = self.encode(prompt, must_fit=True)
        # A recurrent state cannot go back, so it needs a checkpoint where a user's message would follow.
        following = []
        if self.decoder.recurs and is_chat(prompt):
            following = self._prompts.next_turn(prompt, ChatOptions(), answered=True)
        self.decoder.prefill(ids, following, adapter)

    def draft_with(self, small: Session) -> None:
        """Makes a smaller model with the same vocabulary draft this one's replies."""
        if self.decoder.draft_step == 1:
            raise InputError(
                f"These graphs of the {self.target} target cannot check a draft. Drop --draft-bundle, or run graphs "
                "that take 2 to 16 tokens a step, as the native target's do."
            )
        if self._prompts.require_tokenizer().vocabulary() != small._prompts.require_tokenizer().vocabulary():
            raise InputError(
                f"The draft bundle {small.bundle.path} has another vocabulary. Use a smaller model of the same family."
            )
        if small.context < self.context:
            log.warning("The draft bundle holds %d tokens, so it drafts nothing beyond them.", small.context)
        self._draft_decoder = small.decoder

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cached tokens and their state to a file, for `restore`."""
        self.decoder.save(Path(path).expanduser(), self._origin())

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces the cache by one that `save` wrote from the same bundle and target. Any other file is refused."""
        self.decoder.restore(Path(path).expanduser(), self._origin())

    def reset(self) -> None:
        """Empties the cache, so that the next prompt is computed as in a new session."""
        self.decoder.forget()
        self._scorer.forget()

    def close(self) -> None:
        """Releases the graphs and the cache."""
        self.decoder.close()
        if self._draft_decoder:
            self._draft_decoder.close()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _constraints(self) -> ConstraintCompiler:
        return ConstraintCompiler(self._prompts.require_tokenizer(), self._choosable, self.stop_ids)

    def _drafter(self, wanted: bool | None, sampling: Sampling) -> Drafter | None:
        if wanted and self.decoder.draft_step == 1:
            log.warning("--draft changes nothing: these graphs of the %s target cannot check a draft.", self.target)
        if wanted is None:
            wanted = sampling.temperature == 0 or self._draft_decoder is not None
        if not wanted or self.decoder.draft_step == 1:
            return None
        return ModelDrafter(self._draft_decoder, self._choosable) if self._draft_decoder else Drafter()

    def _check_logit_bias(self, given: Mapping[int, float] | None) -> Mapping[int, float]:
        if given is None:
            return {}
        if not isinstance(given, Mapping) or not all(map(_is_bias, given.values())):
            raise InputError("logit_bias must map token ids to numbers, such as {42: -100}.")
        ids = self._prompts.check_ids(list(given), may_be_empty=True)
        if beyond := [token for token in ids if token >= self._choosable and given[token] > 0]:
            raise InputError(f"Token {beyond[0]} is not in the tokenizer, so it is never chosen. Remove its bias.")
        return dict(zip(ids, map(float, given.values()), strict=True))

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


def _is_bias(value: object) -> bool:
    size: Any = abs(value) if isinstance(value, Real) else math.nan
    return bool(size <= sys.float_info.max or size == math.inf)


def _check_penalty(kind: str, value: float | None) -> float:
    if value is not None and not (isinstance(value, Real) and abs(value) <= MAX_PENALTY):
        raise InputError(f"{kind}_penalty must be between -{MAX_PENALTY} and {MAX_PENALTY}, not {value!r}.")
    return value or 0.0


def _check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
