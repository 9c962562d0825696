"""OpenAI's response objects, whole and in chunks."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

FinishReason = Literal["stop", "length", "tool_calls", "abort"]
Part = Literal["content", "reasoning", "tool_call"]


class Response(Struct):
    """Gives every response object the conversions that the OpenAI SDK's have."""

    def model_dump(self) -> dict[str, Any]:
        dumped: dict[str, Any] = msgspec.to_builtins(self)
        return dumped

    def model_dump_json(self) -> str:
        return msgspec.json.encode(self).decode()


class ChunkToken(Response):
    id: int
    text: str
    """What it adds to the content, which can be nothing yet. In other parts, its own text."""
    part: Part = "content"


class TopLogprob(Response):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Response):
    content: list[TokenLogprob]
    refusal: None = None


class TextLogprobs(Response):
    tokens: list[str]
    token_logprobs: list[float | None]
    """None for the first token of a prompt that is echoed."""
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class PromptTokensDetails(Response):
    cached_tokens: int = 0


class CompletionTokensDetails(Response):
    reasoning_tokens: int = 0


class Timings(Response):
    e2e_latency_s: float = 0.0
    time_to_first_token_s: float = 0.0
    time_per_output_token_s: float = 0.0
    prefill_tokens_per_s: float = 0.0
    decode_tokens_per_s: float = 0.0


class Usage(Response):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails
    extra: Timings

    @classmethod
    def of(
        cls,
        prompt: int,
        completion: int,
        reasoning: int = 0,
        cached: int = 0,
        timings: Timings | None = None,
    ) -> "Usage":
        details = (PromptTokensDetails(cached), CompletionTokensDetails(reasoning))
        return cls(prompt, completion, prompt + completion, *details, timings or Timings())


class FunctionCall(Response):
    name: str
    arguments: str
    """A JSON object, as text."""


class ToolCall(Response):
    id: str
    function: FunctionCall
    type: Literal["function"] = "function"


class FunctionDelta(Response, omit_defaults=True):
    arguments: str
    name: str | None = None


class ToolCallDelta(Response, omit_defaults=True):
    """A call's first has its `id`, `type` and name."""

    index: int
    function: FunctionDelta
    id: str | None = None
    type: Literal["function"] | None = None


class Delta(Response, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None
    refusal: None = None


class ChatMessage(Response, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    refusal: None = None


class ChatChunkChoice(Response):
    index: int
    delta: Delta
    finish_reason: FinishReason | None
    logprobs: ChatLogprobs | None
    tokens: list[ChunkToken]


class ChatChoice(Response):
    index: int
    message: ChatMessage
    finish_reason: FinishReason
    logprobs: ChatLogprobs | None


class TextChunkChoice(Response):
    index: int
    text: str
    finish_reason: FinishReason | None
    logprobs: TextLogprobs | None
    tokens: list[ChunkToken]


class TextChoice(Response):
    index: int
    text: str
    finish_reason: FinishReason
    logprobs: TextLogprobs | None


class Answer(Response):
    id: str
    created: int
    model: str


class ChatCompletionChunk(Answer):
    choices: list[ChatChunkChoice]
    usage: Usage | None = None
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    system_fingerprint: str | None = None


class ChatCompletion(Answer):
    choices: list[ChatChoice]
    usage: Usage
    object: Literal["chat.completion"] = "chat.completion"
    system_fingerprint: str | None = None


class CompletionChunk(Answer):
    choices: list[TextChunkChoice]
    usage: Usage | None = None
    object: Literal["text_completion"] = "text_completion"
    system_fingerprint: str | None = None


class Completion(Answer):
    choices: list[TextChoice]
    usage: Usage
    object: Literal["text_completion"] = "text_completion"
    system_fingerprint: str | None = None


Chunk = ChatCompletionChunk | CompletionChunk
