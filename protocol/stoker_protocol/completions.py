"""OpenAI's response objects for completions, streamed and unstreamed."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

FinishReason = Literal["stop", "length", "tool_calls", "abort"]
Part = Literal["content", "reasoning", "tool_call"]


class ResponseStruct(Struct):
    """The base of all response objects, with the conversion methods of the OpenAI SDK's."""

    def model_dump(self) -> dict[str, Any]:
        dumped: dict[str, Any] = msgspec.to_builtins(self)
        return dumped

    def model_dump_json(self) -> str:
        return msgspec.json.encode(self).decode()


class ChunkToken(ResponseStruct):
    """One token in a chunk. This is Stoker's addition to OpenAI's format."""

    id: int
    text: str
    """For content, the text that it releases, which may be empty. Otherwise, its own text."""
    part: Part = "content"


class TopLogprob(ResponseStruct):
    """A token and its log probability."""

    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    """A generated token's log probability, with the most likely tokens at its position."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(ResponseStruct):
    """The logprobs of a chat choice."""

    content: list[TokenLogprob]
    refusal: None = None


class TextLogprobs(ResponseStruct):
    """The logprobs of a text completion choice, as parallel lists."""

    tokens: list[str]
    token_logprobs: list[float | None]
    """None for the first token of a prompt that is echoed."""
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class PromptTokensDetails(ResponseStruct):
    """How many prompt tokens came from the prefix cache."""

    cached_tokens: int = 0


class CompletionTokensDetails(ResponseStruct):
    """How many generated tokens were reasoning, and how much of a prediction was in the answer."""

    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class CacheMiss(ResponseStruct):
    """Where a chat diverged from a recent one that it nearly matched."""

    param: str
    """The part of the request that differs, such as `messages[0]` or `tools[3]`."""
    matched_tokens: int
    """How many tokens the two prompts share before they diverge."""
    repeated_tokens: int
    """How many later tokens the other prompt had too, and had to be computed again."""


class Timings(ResponseStruct, omit_defaults=True):
    """A request's latencies, speeds and cache miss. This is Stoker's addition to OpenAI's usage."""

    # A value that comes from a factory is never omitted, even if it is zero.
    e2e_latency_s: float = field(default_factory=float)
    time_to_first_token_s: float = field(default_factory=float)
    time_per_output_token_s: float = field(default_factory=float)
    prefill_tokens_per_s: float = field(default_factory=float)
    decode_tokens_per_s: float = field(default_factory=float)
    cache_miss: CacheMiss | None = None


class Usage(ResponseStruct):
    """A request's token counts and timings."""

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
    """The function name and arguments of a tool call."""

    name: str
    arguments: str
    """A JSON object, as text."""


class ToolCall(ResponseStruct):
    """A complete tool call from the model."""

    id: str
    function: FunctionCall
    type: Literal["function"] = "function"


class FunctionDelta(ResponseStruct, omit_defaults=True):
    """The next part of a streamed tool call's arguments."""

    arguments: str
    name: str | None = None


class ToolCallDelta(ResponseStruct, omit_defaults=True):
    """Part of a streamed tool call. Only a call's first delta has its `id`, `type` and name."""

    index: int
    function: FunctionDelta
    id: str | None = None
    type: Literal["function"] | None = None


class Delta(ResponseStruct, omit_defaults=True):
    """What one chunk adds to a chat message."""

    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None
    refusal: None = None


class ChatMessage(ResponseStruct, omit_defaults=True):
    """The assistant's message in a chat completion."""

    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    refusal: None = None


class ChatChunkChoice(ResponseStruct, omit_defaults=True):
    """One choice's part of a chat completion chunk."""

    index: int
    delta: Delta
    finish_reason: FinishReason | None
    logprobs: ChatLogprobs | None
    tokens: list[ChunkToken]
    matched_stop: str | None = None
    """The stop string that ended the choice. This is Stoker's addition to OpenAI's format."""


class ChatChoice(ResponseStruct, omit_defaults=True):
    """One choice of a chat completion."""

    index: int
    message: ChatMessage
    finish_reason: FinishReason
    logprobs: ChatLogprobs | None
    matched_stop: str | None = None


class TextChunkChoice(ResponseStruct, omit_defaults=True):
    """One choice's part of a text completion chunk."""

    index: int
    text: str
    finish_reason: FinishReason | None
    logprobs: TextLogprobs | None
    tokens: list[ChunkToken]
    matched_stop: str | None = None


class TextChoice(ResponseStruct, omit_defaults=True):
    """One choice of a text completion."""

    index: int
    text: str
    finish_reason: FinishReason
    logprobs: TextLogprobs | None
    matched_stop: str | None = None


class CompletionBase(ResponseStruct):
    """The fields that every completion and chunk has."""

    id: str
    created: int
    model: str


class ChatCompletionChunk(CompletionBase):
    """One chunk of a streamed chat completion."""

    choices: list[ChatChunkChoice]
    usage: Usage | None = None
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    system_fingerprint: str | None = None


class ChatCompletion(CompletionBase):
    """The response to an unstreamed chat request."""

    choices: list[ChatChoice]
    usage: Usage
    object: Literal["chat.completion"] = "chat.completion"
    system_fingerprint: str | None = None


class CompletionChunk(CompletionBase):
    """One chunk of a streamed text completion."""

    choices: list[TextChunkChoice]
    usage: Usage | None = None
    object: Literal["text_completion"] = "text_completion"
    system_fingerprint: str | None = None


class Completion(CompletionBase):
    """The response to an unstreamed text completion request."""

    choices: list[TextChoice]
    usage: Usage
    object: Literal["text_completion"] = "text_completion"
    system_fingerprint: str | None = None


Chunk = ChatCompletionChunk | CompletionChunk
