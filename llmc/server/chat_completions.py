"""`/v1/chat/completions`"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace

from llmc.runtime.generation import Generation
from llmc.runtime.text import ChatOptions
from llmc.runtime.text.pieces import Piece
from llmc.runtime.text.replies.calls import new_call_id
from llmc.server.chat_input import template_args, template_messages
from llmc.server.errors import ApiError
from llmc.server.logprobs import LogprobWriter
from llmc.server.requests import ChatRequest, Object, Tool, validated
from llmc.server.served import Served, Usage, finish_reason, write_response
from llmc.server.strict_tools import StrictTools


class ChatCompletion:
    """One request. Making it checks all that can be checked, and `run` uses the model."""

    def __init__(self, served: Served, request: ChatRequest) -> None:
        adapter = served.adapter_option(request.model)
        limits = {request.max_tokens, request.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise ApiError("max_tokens and max_completion_tokens differ. Give one of them.", param="max_tokens")
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
        tools = [validated(Tool, tool, "tools", number) for number, tool in enumerate(request.tools)]
        offered = request.tools if request.tools and request.tool_choice != "none" else None
        template = served.tokenizer.template_for(ChatOptions(offered))
        self._served, self._request = served, request
        self._strict = StrictTools([tool.function for tool in tools])
        self._messages = template_messages(request, template)
        self._options: Object = adapter | {
            "max_new_tokens": next(iter(limits), None),
            "logprobs": request.top_logprobs if request.logprobs else None,
            "repeatable": served.repeatable,
            "tools": offered,
            "tool_choice": request.tool_choice,
            "describe_tools": True,
            "documents": request.documents,
            "template_args": template_args(request, template),
            "continue_final_message": request.continue_final_message,
        }
        self._first = self._generate(0)
        self._logprobs, self._usage = LogprobWriter(served.tokenizer), Usage()

    def run(self) -> Iterator[bytes]:
        kind = "chat.completion.chunk" if self._request.stream else "chat.completion"
        model = self._request.model or self._served.name
        return write_response(self._request, model, "chatcmpl", kind, self._choices(), self._usage)

    def _generate(self, choice: int) -> Generation:
        return self._served.session.generate(self._messages, **self._request.options(choice), **self._options)

    def _choices(self) -> Iterator[Object]:
        for index in range(self._request.n):
            reply = self._generate(index) if index else self._first
            parts = self._streamed(reply) if self._request.stream else [self._whole(reply)]
            yield from ({"index": index, "logprobs": None, "finish_reason": None} | part for part in parts)
            self._usage.add(reply, index == 0)

    def _pieces(self, reply: Generation) -> Iterator[Piece]:
        """Yields the reply's pieces, with the calls that the request allows in OpenAI's form."""
        for piece in reply:
            calls, content = [], piece.content
            for function in (call["function"] for call in piece.tool_calls):
                if self._strict.allows(function):
                    written = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
                    calls.append({"id": new_call_id(), "type": "function", "function": written})
                else:
                    content += json.dumps(function, ensure_ascii=False)
            last = bool(calls) and not self._request.parallel_tool_calls
            yield replace(piece, content=content, tool_calls=tuple(calls[:1] if last else calls))
            if last:
                return

    def _streamed(self, reply: Generation) -> Iterator[Object]:
        yield {"delta": {"role": "assistant", "content": ""}}
        calls = 0
        for piece in self._pieces(reply):
            numbered = [{"index": index} | call for index, call in enumerate(piece.tool_calls, calls)]
            calls += len(numbered)
            parts = {"content": piece.content, "reasoning_content": piece.reasoning, "tool_calls": numbered}
            delta = {name: value for name, value in parts.items() if value}
            if delta or self._request.logprobs:
                yield {"delta": delta, "logprobs": self._logprobs_of([piece])}
        yield {"delta": {}, "finish_reason": _finish_reason(reply, calls)}

    def _whole(self, reply: Generation) -> Object:
        pieces = list(self._pieces(reply))
        content, calls = "".join(piece.content for piece in pieces), [call for p in pieces for call in p.tool_calls]
        message: Object = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
        if reasoning := "".join(piece.reasoning for piece in pieces):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        reason = _finish_reason(reply, len(calls))
        return {"message": message, "logprobs": self._logprobs_of(pieces), "finish_reason": reason}

    def _logprobs_of(self, pieces: list[Piece]) -> Object | None:
        return self._logprobs.for_chat(pieces) if self._request.logprobs else None


def _finish_reason(reply: Generation, calls: int) -> str:
    return "tool_calls" if calls and reply.stop_reason in (None, "stop") else finish_reason(reply)
