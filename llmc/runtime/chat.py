"""A conversation that drops its oldest turns to fit the model's KV cache."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from llmc.errors import InputError
from llmc.runtime.generation import Generation
from llmc.runtime.session import Session
from llmc.runtime.text import ChatOptions, Messages
from llmc.runtime.text.messages import PromptTooLongError
from llmc.runtime.text.replies.calls import new_call_id

log = logging.getLogger("llmc")

REPLY_SHARE = 4  # old turns are dropped until a quarter of the KV cache is free for the reply

Message = dict[str, Any]


@dataclass
class _Exchange:
    sent: list[Message]  # the user's message, or the results of the calls before it
    reply: Generation

    def __post_init__(self) -> None:
        self._call_ids: list[str] = []

    @property
    def messages(self) -> list[Message]:
        answer = self.reply.message
        if calls := answer.get("tool_calls"):
            self._call_ids += [new_call_id() for _ in calls[len(self._call_ids) :]]
            answer["tool_calls"] = [{"id": name} | call for name, call in zip(self._call_ids, calls, strict=True)]
        return [*self.sent, answer]


_Turn = list[_Exchange]  # a user's message and all that it led to, which is dropped as a whole


class Chat:
    def __init__(self, session: Session, system: str | None = None) -> None:
        if session.tokenizer is None or not session.tokenizer.has_chat_template:
            raise InputError(
                f"{session.bundle.manifest.model.name} has no chat template. "
                "Complete text with `llmc run`, or export an instruction-tuned model."
            )
        self.session = session
        self.system = system
        self._turns: list[_Turn] = []

    @property
    def messages(self) -> list[Message]:
        """Returns the conversation so far. An interrupted reply includes only the text that was read."""
        return self._messages(self._turns)

    @property
    def open_calls(self) -> list[dict[str, Any]]:
        """Returns the tool calls of the last reply, which await `send_results`."""
        return self._turns[-1][-1].messages[-1].get("tool_calls", []) if self._turns else []

    def send(self, text: str, max_new_tokens: int | None = None, **options: Any) -> Generation:
        """Streams the reply, with the options of `Session.generate`. A refused message leaves the history as it was."""
        return self._reply(self._turns, [], [{"role": "user", "content": text}], max_new_tokens, options)

    def send_results(self, results: Sequence[Any], max_new_tokens: int | None = None, **options: Any) -> Generation:
        """Gives the model a result for each of `open_calls`, in order, and streams its reply."""
        calls = self.open_calls
        if not calls or not isinstance(results, list | tuple) or len(results) != len(calls):
            raise InputError(f"The last reply made {len(calls)} tool calls. Give a list with one result for each.")
        sent = [
            {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": result}
            for call, result in zip(calls, results, strict=True)
        ]
        return self._reply(self._turns[:-1], self._turns[-1], sent, max_new_tokens, options)

    def clear(self) -> None:
        """Forgets every turn, and keeps the system prompt."""
        self._turns = []

    def _reply(
        self, earlier: list[_Turn], turn: _Turn, sent: list[Message], limit: int | None, options: dict[str, Any]
    ) -> Generation:
        room = max(self.session.context // REPLY_SHARE, 1)
        if isinstance(limit, int):
            room = min(room, limit)
        template_options = {field.name: options[field.name] for field in fields(ChatOptions) if field.name in options}
        if options.get("tool_choice") == "none":
            template_options["tools"] = None

        def prompt(dropped: int) -> list[Message]:
            return [*self._messages([*earlier[dropped:], turn]), *sent]

        # A message that does not fit by itself is refused before any history is rendered.
        self.session.encode(prompt(len(earlier)), must_fit=True, **template_options)
        dropped = 0
        while dropped < len(earlier) and not self._leaves_room(prompt(dropped), template_options, room):
            dropped += 1
        reply = self.session.generate(prompt(dropped), limit, **options)
        if dropped:
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            log.warning("Dropped the oldest %s, to fit the cache of %d tokens.", turns, self.session.context)
        self._turns = [*earlier[dropped:], [*turn, _Exchange(sent, reply)]]
        return reply

    def _leaves_room(self, messages: Messages, template_options: dict[str, Any], room: int) -> bool:
        try:
            return len(self.session.encode(messages, must_fit=True, **template_options)) + room <= self.session.context
        except PromptTooLongError:
            return False

    def _messages(self, turns: list[_Turn]) -> list[Message]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return system + [message for turn in turns for exchange in turn for message in exchange.messages]
