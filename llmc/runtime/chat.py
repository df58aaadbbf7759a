"""A conversation that drops its oldest turns to fit the model's KV cache."""

from __future__ import annotations

import logging
from typing import Any

from llmc.errors import InputError
from llmc.runtime.generation import Generation
from llmc.runtime.session import Session
from llmc.runtime.text import Messages, Tools
from llmc.runtime.text.messages import PromptTooLongError

log = logging.getLogger("llmc")

REPLY_SHARE = 4  # old turns are dropped until a quarter of the KV cache is free for the reply


class Chat:
    def __init__(self, session: Session, system: str | None = None) -> None:
        if session.tokenizer is None or not session.tokenizer.has_chat_template:
            raise InputError(
                f"{session.bundle.manifest.model.name} has no chat template. "
                "Complete text with `llmc run`, or export an instruction-tuned model."
            )
        self.session = session
        self.system = system
        self._turns: list[tuple[str, Generation]] = []

    @property
    def messages(self) -> list[dict[str, str]]:
        """Returns the conversation so far. An interrupted reply includes only the text that was read."""
        return self._messages(first_turn=0)

    def send(self, text: str, max_new_tokens: int | None = None, **options: Any) -> Generation:
        """Streams the reply, with the options of `Session.generate`. A refused message leaves the history as it was."""
        room = max(self.session.context // REPLY_SHARE, 1)
        if isinstance(max_new_tokens, int):
            room = min(room, max_new_tokens)
        message, tools = {"role": "user", "content": text}, options.get("tools")
        # A message that does not fit by itself is refused before any history is rendered.
        self.session.encode([*self._messages(len(self._turns)), message], tools=tools, must_fit=True)
        dropped = 0
        while dropped < len(self._turns) and not self._leaves_room([*self._messages(dropped), message], tools, room):
            dropped += 1
        reply = self.session.generate([*self._messages(dropped), message], max_new_tokens, **options)
        if dropped:
            turns = "turn" if dropped == 1 else f"{dropped} turns"
            log.warning("Dropped the oldest %s, to fit the cache of %d tokens.", turns, self.session.context)
        self._turns = [*self._turns[dropped:], (text, reply)]
        return reply

    def clear(self) -> None:
        """Forgets every turn, and keeps the system prompt."""
        self._turns = []

    def _leaves_room(self, messages: Messages, tools: Tools | None, room: int) -> bool:
        try:
            return len(self.session.encode(messages, tools=tools, must_fit=True)) + room <= self.session.context
        except PromptTooLongError:
            return False

    def _messages(self, first_turn: int) -> list[dict[str, str]]:
        messages = [] if self.system is None else [{"role": "system", "content": self.system}]
        for text, reply in self._turns[first_turn:]:
            messages += [{"role": "user", "content": text}, {"role": "assistant", "content": reply.text}]
        return messages
