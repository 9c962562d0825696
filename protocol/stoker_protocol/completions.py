"""OpenAI's response objects, whole and in chunks."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

FinishReason = Literal["stop", "length", "tool_calls", "abort"]
Part = Literal["content", "reasoning", "tool_call"]


class ResponseStruct(Struct):
    """Gives every response object the conversions that the OpenAI SDK's have."""

    def model_dump(self) -> dict[str, Any]:
        dumped: dict[str, Any] = msgspec.to_builtins(self)
        return dumped

    def model_dump_json(self) -> str:
        return msgspec.json.encode(self).decode()


class ChunkToken(ResponseStruct):
    id: int
    text: str
    """What it adds to the content, which can be nothing yet. In other parts, its own text."""
    part: Part = "content"


class TopLogprob(ResponseStruct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(ResponseStruct):
    content: list[TokenLogprob]
    refusal: None = None


class TextLogprobs(ResponseStruct):
    tokens: list[str]
    token_logprobs: list[float | None]
    """None for the first token of a prompt that is echoed."""
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class PromptTokensDetails(ResponseStruct):
    cached_tokens: int = 0


class CompletionTokensDetails(ResponseStruct):
    reasoning_tokens: int = 0


class Timings(ResponseStruct):
    e2e_latency_s: float = 0.0
    time_to_first_token_s: float = 0.0
    time_per_output_token_s: float = 0.0
    prefill_tokens_per_s: float = 0.0
    decode_tokens_per_s: float = 0.0


class Usage(ResponseStruct):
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


class FunctionCall(ResponseStruct):
    name: str
    arguments: str
    """A JSON object, as text."""


class ToolCall(ResponseStruct):
    id: str
    function: FunctionCall
    type: Literal["function"] = "function"


class FunctionDelta(ResponseStruct, omit_defaults=True):
    arguments: str
    name: str | None = None


class ToolCallDelta(ResponseStruct, omit_defaults=True):
    """A call's first has its `id`, `type` and name."""

    index: int
    function: FunctionDelta
    id: str | None = None
    type: Literal["function"] | None = None


class Delta(ResponseStruct, omit_defaults=True):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None
    refusal: None = None


class ChatMessage(ResponseStruct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    refusal: None = None


class ChatChunkChoice(ResponseStruct):
    index: int
    delta: Delta
    finish_reason: FinishReason | None
    logprobs: ChatLogprobs | None
    tokens: list[ChunkToken]


class ChatChoice(ResponseStruct):
    index: int
    message: ChatMessage
    finish_reason: FinishReason
    logprobs: ChatLogprobs | None


class TextChunkChoice(ResponseStruct):
    index: int
    text: str
    finish_reason: FinishReason | None
    logprobs: TextLogprobs | None
    tokens: list[ChunkToken]


class TextChoice(ResponseStruct):
    index: int
    text: str
    finish_reason: FinishReason
    logprobs: TextLogprobs | None


class CompletionBase(ResponseStruct):
    id: str
    created: int
    model: str


class ChatCompletionChunk(CompletionBase):
    choices: list[ChatChunkChoice]
    usage: Usage | None = None
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    system_fingerprint: str | None = None


class ChatCompletion(CompletionBase):
    choices: list[ChatChoice]
    usage: Usage
    object: Literal["chat.completion"] = "chat.completion"
    system_fingerprint: str | None = None


class CompletionChunk(CompletionBase):
    choices: list[TextChunkChoice]
    usage: Usage | None = None
    object: Literal["text_completion"] = "text_completion"
    system_fingerprint: str | None = None


class Completion(CompletionBase):
    choices: list[TextChoice]
    usage: Usage
    object: Literal["text_completion"] = "text_completion"
    system_fingerprint: str | None = None


Chunk = ChatCompletionChunk | CompletionChunk
