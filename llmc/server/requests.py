"""The bodies of requests. A field that is not listed here is refused."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from llmc.server.errors import ApiError

MAX_CHOICES = 16_384  # prompts times `n`
MAX_ALTERNATIVES = 20
MAX_STOP_STRINGS = 64

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
Count = Annotated[int, Field(ge=0)]
Object = dict[str, Any]


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(_Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(_Fields):
    name: str = ""
    description: str = ""
    definition: Object = Field(alias="schema")
    strict: bool = True  # the schema is enforced either way


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the field json_schema and the type json_schema go together")
        return self

    @property
    def required_schema(self) -> Object | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class Function(_Fields):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: Object = {}
    strict: bool = False


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class Request(_Fields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=128)
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=MAX_STOP_STRINGS)] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Labels, which go to the log.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, str] | None = None
    # These are not OpenAI's.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    grammar: str | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    @property
    def labels(self) -> Object:
        return self.model_dump(include={"user", "safety_identifier", "prompt_cache_key", "metadata"}, exclude_none=True)

    def options(self, choice: int) -> Object:
        """Returns the keywords of `Session.generate` that both routes have, for one of the `n` replies."""
        same = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
        return {name: getattr(self, name) for name in (*same, "stop", "grammar")} | {
            "seed": None if self.seed is None else (self.seed + choice) % 2**64,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "json_schema": self.response_format.required_schema,
            "stop_ids": [] if self.ignore_eos else None,
            "special_tokens": not self.skip_special_tokens,
        }


class CompletionRequest(Request):
    prompt: Any  # the session checks ids faster, and with a clearer message
    max_tokens: Count = 16
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""


class ChatRequest(Request):
    messages: list[Object] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Object] = []  # templates show them with their keys in the order given
    tool_choice: Literal["auto", "none", "required"] | Object = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = ["text"]
    # These are not OpenAI's.
    chat_template_kwargs: Object = {}
    documents: list[Object] | None = None
    continue_final_message: bool = False


Body = TypeVar("Body", bound=BaseModel)


def parse_body(kind: type[Body], body: bytes) -> Body:
    try:
        return validated(kind, from_json(body, allow_inf_nan=False))
    except ValueError as error:
        raise ApiError(f"The request is not valid JSON: {error}. Correct it.") from None


def validated(kind: type[Body], given: Any, *within: str | int) -> Body:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = [str(step)[:80] for step in (*within, *first["loc"])]
        if not path:
            raise ApiError("The request must be a JSON object.") from None
        if first["type"] == "extra_forbidden":
            message = f"llmc does not support the field {'.'.join(path)}. Leave it out."
            raise ApiError(message, param=path[0], code="unsupported_parameter") from None
        raise ApiError(f"{'.'.join(path)}: {first['msg']}.", param=path[0], code="invalid_value") from None
