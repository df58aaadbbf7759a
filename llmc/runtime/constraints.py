"""Keeps a reply within a JSON schema or a grammar, through llguidance's token masks."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from llmc.errors import InputError, UnsupportedError
from llmc.runtime.schema_keywords import check_keywords
from llmc.runtime.text import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

log = logging.getLogger("llmc")

# Given free white space, a small model can write it until the cache is full.
_JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LONGEST_CAUSE = 300
MAX_CHARACTERS = 2**18  # of one schema or grammar, which then compiles within about a second


@dataclass(frozen=True)
class Allowed:
    """What a reply may be: an answer that fits the schema or the grammar, or a call of one of the functions."""

    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = None
    functions: Mapping[str, Any] = field(default_factory=dict)  # each name's schema of arguments
    call_tags: tuple[str, str] = ("", "")
    reasoning_end: str | None = None  # the reply is free up to this text


class Constraint:
    """One reply's place in its grammar. It follows only chosen tokens, so a rejected draft leaves no trace."""

    def __init__(self, matcher: LLMatcher, own_stop_ids: Sequence[int], stop_ids: Set[int]) -> None:
        self._matcher = matcher
        self._own_stop_ids = list(own_stop_ids)
        self._stop_ids = stop_ids
        self.finished = False  # nothing more can follow

    def mask(self, logits: np.ndarray, history: Sequence[int]) -> None:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").astype(bool)
        allowed[self._own_stop_ids] = False  # the caller may have replaced them
        allowed[[token for token in self._stop_ids if token < len(logits)]] = self._matcher.is_accepting()
        logits[~allowed] = -np.inf

    def follow(self, token: int) -> None:
        if token not in self._stop_ids:
            self._matcher.consume_token(token)
            self._check()
        self.finished = token in self._stop_ids or self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"The schema or grammar failed during the reply: {_cause(self._matcher)}. Simplify it.")


class ConstraintCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = min(vocab_size, tokenizer.vocab_size)
        self._stop_ids = sorted(token for token in stop_ids if token < self._vocab_size)

    def compile(self, allowed: Allowed, stop_ids: Set[int]) -> Constraint:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, self._grammar(allowed), log_level=0, limits=limits)
        if matcher.is_error():
            raise InputError(f"The schema or grammar cannot be used: {_cause(matcher)}. Correct or remove that part.")
        for warning in matcher.get_grammar_warnings():
            log.warning("The schema or grammar is not enforced in full: %.*s", _LONGEST_CAUSE, warning)
        return Constraint(
            matcher, [token for token in self._vocabulary.eos_tokens if token < self._vocab_size], stop_ids
        )

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        try:
            return LLTokenizer(self._tokenizer.to_json(), eos_token=self._stop_ids or None)
        except ValueError as error:
            raise UnsupportedError(
                f"llguidance cannot read this model's tokenizer ({error}), so its replies cannot be constrained."
            ) from error

    def _grammar(self, allowed: Allowed) -> str:
        """Returns llguidance's list of grammars: a frame in Lark, and the parts that it names."""
        parts: dict[str, dict[str, Any]] = {}
        if allowed.json_schema is not None:
            parts["answer"] = _from_schema(allowed.json_schema)
        if allowed.grammar is not None:
            parts["answer"] = _from_text(allowed.grammar)
        choices = [f"@{name}" for name in parts]
        for number, (name, schema) in enumerate(allowed.functions.items()):
            parts[f"arguments{number}"] = _from_schema(schema)
            before, after = allowed.call_tags
            start = self._literal(f'{before}{{"name": {json.dumps(name)}, "arguments": ')
            choices.append(f"{start} @arguments{number} {self._literal('}' + after)}")
        frame = f"answer: {' | '.join(choices)}\n{self._start_rule(allowed.reasoning_end)}"
        return json.dumps({"grammars": [{"lark_grammar": frame}, *(v | {"name": k} for k, v in parts.items())]})

    def _start_rule(self, reasoning_end: str | None) -> str:
        if reasoning_end is None:
            return "start: answer"
        end = self._literal(reasoning_end)
        if "<[" in end:
            return f"start: /(?s:.*)/ {end} /\\n{{0,2}}/ answer"
        return f"start: thought /\\n{{0,2}}/ answer\nthought[lazy]: /(?s:.*)/ {end}"

    def _literal(self, text: str) -> str:
        """Returns Lark for a fixed text. A string there never matches a special token, so those go by their ids."""
        ids, terms = self._tokenizer.encode(text, special_tokens=False), []
        for special in dict.fromkeys(filter(self._vocabulary.is_special_token, ids)):
            text = text.replace(self._tokenizer.decode([special], special_tokens=True), f"\0{special}\0")
        for index, piece in enumerate(text.split("\0")):
            if piece:
                terms.append(f"<[{piece}]>" if index % 2 else json.dumps(piece, ensure_ascii=False))
        return " ".join(terms)


def _from_schema(schema: Any) -> dict[str, Any]:
    from llguidance import LLMatcher

    try:
        text = json.dumps(schema, allow_nan=False)
        _check_size(text)
        check_keywords(schema)
        grammars = LLMatcher.grammar_from_json_schema(text, defaults=_JSON_LAYOUT)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The JSON schema is not valid: {error}. Correct it.") from error
    return json.loads(grammars)["grammars"][0]


def _from_text(grammar: Any) -> dict[str, Any]:
    from llguidance.gbnf_to_lark import any_to_lark

    _check_size(str(grammar))
    try:
        return {"lark_grammar": any_to_lark(grammar)}
    except Exception as error:  # the converter raises plain Exception
        raise InputError(
            f"The grammar is not valid: {str(error)[:_LONGEST_CAUSE]}. "
            "Give Lark with a `start:` rule, or GBNF with a `root ::=` rule."
        ) from error


def _check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The schema or grammar is over the limit of {MAX_CHARACTERS:,} characters. Shorten it.")


def _cause(matcher: LLMatcher) -> str:
    cause = matcher.get_error().partition("<backtrace>")[0].replace("<non-verbose/>", "")
    if "coerce_one_of" in cause:  # llguidance's remedy is an option that llmc does not offer
        return "the choices of a oneOf overlap, which only anyOf allows"
    return " ".join(cause.split())[:_LONGEST_CAUSE].rstrip(".")
