"""Reads the `response_template` of a tokenizer's config: transformers' description of a model's replies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import regex

from llmc.errors import InputError
from llmc.runtime.text.messages import REASONING_FIELDS
from llmc.runtime.text.replies.bodies import READERS
from llmc.runtime.text.replies.layout import MATCH_SECONDS, Layout, Part, Pattern, Region, compile_pattern, too_slow

Spec = Mapping[str, Any]

_PARTS: dict[str, Part] = {"content": "content", "tool_calls": "tool_calls"}
_PARTS |= dict.fromkeys(REASONING_FIELDS, "reasoning")
_PLACEHOLDER = regex.compile(r"\{([\w.]+)\}")


class ResponseTemplate:
    def __init__(self, spec: Any) -> None:
        try:
            if spec.get("version", 1) != 1:
                raise ValueError(f"llmc reads version 1, not {spec['version']!r:.20}")
            anchor = _marker(spec, "start_anchor")
            # A field that a message has no place for stays in the answer, with its markers.
            regions = [_region(_PARTS[name], field) for name, field in spec["fields"].items() if name in _PARTS]
            unmarked = [region for region in regions if region.open is None]
            if anchor is None or len(unmarked) > 1:
                raise ValueError("it needs a start anchor, and at most one field without an opening marker")
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError, regex.error) as error:
            raise InputError(
                f"The model's response_template is not valid ({type(error).__name__}: {error}). "
                "Correct or remove it in tokenizer_config.json, and export again."
            ) from error
        self._anchor = anchor
        self._marked = tuple(region for region in regions if region.open is not None)
        # Where the answer has markers of its own, the text between regions is only their framing.
        framed = any(region.part == "content" for region in self._marked)
        self._outside = unmarked[0] if unmarked else Region("ignored" if framed else "content", strip=True)

    def layout(self, with_calls: bool) -> Layout:
        if with_calls:
            return Layout(self._marked, self._outside)
        return Layout(tuple(map(_without_calls, self._marked)), _without_calls(self._outside))

    def written(self, prompt: str) -> str | None:
        """Returns the end of the prompt that belongs to the reply, or None if the anchor is missing."""
        try:
            ends = [match.end() for match in self._anchor.finditer(prompt, timeout=MATCH_SECONDS)]
        except TimeoutError:
            raise too_slow() from None
        return prompt[ends[-1] :] if ends else None


def _without_calls(region: Region) -> Region:
    """With no tools to call, whatever looks like a call is part of the answer."""
    return replace(region, read=lambda body, groups: None) if region.read else region


def _marker(spec: Spec, key: str) -> Pattern | None:
    if key not in spec:
        return compile_pattern(spec[f"{key}_pattern"]) if f"{key}_pattern" in spec else None
    texts = [spec[key]] if isinstance(spec[key], str) else spec[key]
    if not texts or not all(texts):
        raise ValueError(f"{key} is empty")
    return compile_pattern("|".join(map(regex.escape, sorted(texts, key=len, reverse=True))))


def _region(part: Part, field: Spec) -> Region:
    opening, closing = _marker(field, "open"), _marker(field, "close")
    if field.get("content", "text") not in READERS:
        raise ValueError(f"the content type {field['content']!r:.40} is unknown")
    if part == "tool_calls":
        return Region(part, opening, closing, partial(_read_calls, field))
    texts = field.get("close", [None])
    return Region(
        part,
        opening,
        closing,
        strip=field.get("content_args", {}).get("strip", True),
        joiner=str(field.get("join", "\n")),
        closing_text=texts if isinstance(texts, str) else texts[0],
    )


def _read_calls(field: Spec, body: str, groups: Mapping[str, str]) -> Any:
    try:
        value = READERS[field.get("content", "text")](body, field.get("content_args", {}))
        if field.get("transform") is None:
            return value
        if field.get("transform_each"):
            return [_fill(field["transform"], {**groups, **item}) for item in value]
        return _fill(field["transform"], {**groups, "content": value})
    except (AttributeError, KeyError, TypeError, regex.error) as error:
        raise ValueError("the text does not have the form that the template describes") from error


def _fill(shape: Any, values: Spec) -> Any:
    """Returns `shape` with each string of the form `{a.b}` replaced by `values["a"]["b"]`."""
    if isinstance(shape, dict):
        return {key: _fill(item, values) for key, item in shape.items()}
    if isinstance(shape, list):
        return [_fill(item, values) for item in shape]
    if not isinstance(shape, str) or not (match := _PLACEHOLDER.fullmatch(shape)):
        return shape
    found: Any = values
    for key in match[1].split("."):
        found = found[key]
    return found
