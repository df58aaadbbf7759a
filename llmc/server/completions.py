"""`/v1/completions`"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from llmc.runtime.generation import Generation
from llmc.runtime.prompts import is_chat
from llmc.runtime.text.pieces import Piece
from llmc.server.errors import ApiError
from llmc.server.logprobs import LogprobWriter
from llmc.server.requests import MAX_CHOICES, CompletionRequest, Object
from llmc.server.served import Served, Usage, finish_reason, write_response

MAX_PROMPT_TOKENS = 2**20  # over all the choices of a request, since `echo` answers with several values for each


class Completion:
    """One request. Making it checks all that can be checked, and `run` uses the model."""

    def __init__(self, served: Served, request: CompletionRequest) -> None:
        if request.best_of not in (None, request.n):
            raise ApiError("llmc does not rank replies. Leave best_of out, or set it to n.", param="best_of")
        self._served, self._request = served, request
        self._adapter = served.adapter_option(request.model)
        self._scores = request.echo and request.logprobs is not None
        self._prompts = _listed(request.prompt, request.n)
        self._ids: list[list[int]] = []
        total = 0
        for prompt in self._prompts:
            self._ids.append(served.session.encode(prompt, must_fit=True))
            if (total := total + request.n * len(self._ids[-1])) > MAX_PROMPT_TOKENS:
                message = f"The prompts, times n, are over the limit of {MAX_PROMPT_TOKENS:,} tokens. Send fewer."
                raise ApiError(message, param="prompt")
        self._generate(self._ids[0], 0).close()
        self._logprobs, self._usage = LogprobWriter(served.tokenizer), Usage()

    def run(self) -> Iterator[bytes]:
        model = self._request.model or self._served.name
        return write_response(self._request, model, "cmpl", "text_completion", self._choices(), self._usage)

    def _generate(self, ids: list[int], choice: int) -> Generation:
        request = self._request
        options = request.options(choice) | self._adapter
        repeatable = self._served.repeatable and not self._scores  # scoring has already computed the prompt
        return self._served.session.generate(
            ids, request.max_tokens, logprobs=request.logprobs, repeatable=repeatable, **options
        )

    def _choices(self) -> Iterator[Object]:
        request, session = self._request, self._served.session
        if self._scores and self._served.repeatable:
            session.reset()  # the prompts then share work only with each other
        # In sorted order, each prompt finds the longest prefix that it shares with any other in the KV cache.
        for number in sorted(range(len(self._ids)), key=self._ids.__getitem__):
            ids, echoed, reused = self._ids[number], [], None
            if request.echo and request.logprobs is not None:
                fed = session.decoder.fed_tokens
                echoed = session.score(ids, request.logprobs, **self._adapter)
                reused = max(len(ids) - (session.decoder.fed_tokens - fed), 0)
            for choice in range(request.n):
                reply = self._generate(ids, choice)
                yield from self._choice(number * request.n + choice, self._echo(number, echoed), reply)
                self._usage.add(reply, choice == 0, reused)

    def _echo(self, number: int, pieces: list[Piece]) -> tuple[str, list[Piece], list[int]]:
        """Returns the prompt's text, its scored pieces and their offsets, as far as the request asks for them."""
        if not self._request.echo:
            return "", [], []
        given, decoded = self._prompts[number], self._served.tokenizer.decode(self._ids[number], special_tokens=True)
        text = given if isinstance(given, str) else decoded
        added = len(decoded) - len(text) if decoded.endswith(text) else 0  # the tokenizer's start token
        return text, pieces, [max(offset, 0) for offset in _offsets(pieces, -added)]

    def _choice(self, index: int, echo: tuple[str, list[Piece], list[int]], reply: Generation) -> Iterator[Object]:
        def part(text: str, pieces: Sequence[Piece], offsets: Sequence[int], reason: str | None = None) -> Object:
            logprobs = None if self._request.logprobs is None else self._logprobs.for_completion(pieces, offsets)
            return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

        text, pieces, offsets = echo[0], list(echo[1]), list(echo[2])
        if self._request.stream and self._request.echo:
            yield part(text, pieces, offsets)
        for piece in reply:
            if self._request.stream:
                yield part(piece.text, [piece], [len(text)])
            pieces.append(piece)
            offsets.append(len(text))
            text += piece.text
        # Evaluation tools drop the last entry as the one new token, so a stop token needs an entry too.
        ending = [reply.stop_token] if reply.stop_token and self._request.echo else []
        if self._request.stream:
            yield part("", ending, [len(text)] * len(ending), finish_reason(reply))
        else:
            yield part(text, pieces + ending, offsets + [len(text)] * len(ending), finish_reason(reply))


def _listed(prompt: Any, n: int) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    if len(prompts) * n > MAX_CHOICES:
        raise ApiError(f"The prompts, times n, are over the limit of {MAX_CHOICES:,}. Send fewer.", param="prompt")
    if any(is_chat(item) or not isinstance(item, str | list) for item in prompts):
        raise ApiError("prompt must be text, a list of token ids, or a list of either.", param="prompt")
    return prompts


def _offsets(pieces: Sequence[Piece], start: int) -> list[int]:
    return list(accumulate((len(piece.text) for piece in pieces), initial=start))[:-1]
