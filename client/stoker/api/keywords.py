"""Each method's keyword arguments, for editors and type checkers. The protocol validates them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, Required, TypedDict, TypeVar

from stoker.core.arguments import ModelName
from stoker.core.generation import Token
from stoker.structured.tools import Approve, ToolFunction
from stoker_protocol.completions import ChatMessage
from stoker_protocol.options import KvCacheType, Priority
from stoker_protocol.results import Progress

Messages = Iterable[Mapping[str, Any] | ChatMessage]
Format = Mapping[str, Any] | None
F = TypeVar("F")
"""A turn's `response_format`, which is a `Format` or a type. It decides what the turn returns."""


class SamplingKeywords(TypedDict, total=False):
    """The sampling options, which a request or a `reload` can set."""

    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    max_tokens: int | None
    ignore_eos: bool | None


class ReloadKeywords(SamplingKeywords, total=False):
    """The keywords of `reload`: load options and default sampling options."""

    context_window_size: int | None
    gpu_layers: int | None
    cpu_expert_layers: int | None
    devices: Sequence[str] | None
    tensor_split: Sequence[float] | None
    flash_attention: bool | None
    kv_cache_type: KvCacheType | None
    image_max_tokens: int | None
    chat_template: str | os.PathLike[str] | None
    lora_adapters: ModelName | Sequence[ModelName | Mapping[str, Any]] | None
    draft_model: ModelName | None
    mtp: bool | None
    pinned: bool | None
    ttl_seconds: float | None


class AttachKeywords(TypedDict, total=False):
    """The keywords of every call that reads an answer."""

    on_token: Callable[[Token], object] | None
    on_progress: Callable[[Progress], object] | None
    timeout: float | None


class GenerationKeywords(SamplingKeywords, AttachKeywords, total=False):
    """The keywords that chat and text completions share."""

    model: ModelName | None
    n: int | None
    max_completion_tokens: int | None
    top_logprobs: int | None
    stream_options: Mapping[str, bool] | None
    priority: Priority | None
    prediction: Mapping[str, Any] | None
    durable: str | None
    user: str | None
    extra_body: Mapping[str, Any] | None


class TurnKeywords(GenerationKeywords, total=False):
    """The keywords that every kind of chat request takes."""

    logprobs: bool | None
    reasoning_effort: str | None
    max_reasoning_tokens: int | None
    chat_template_kwargs: Mapping[str, Any] | None


class ParseKeywords(TurnKeywords, total=False):
    """The keywords of `chat.completions.parse`."""

    messages: Required[Messages]


class ToolChoiceKeywords(TurnKeywords, total=False):
    """The keywords that say which tools the model may call."""

    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool | None


class ActKeywords(ToolChoiceKeywords, total=False):
    """The keywords of `act` and `generate`."""

    response_format: Format


class ChatCreateKeywords(ParseKeywords, ActKeywords, total=False):
    """The keywords of `chat.completions.create`."""

    tools: Iterable[Mapping[str, Any]] | None
    continue_final_message: bool | None


class ConversationKeywords(ToolChoiceKeywords, Generic[F], total=False):
    """The keywords of a conversation and of each of its turns."""

    response_format: F
    tools: Iterable[Mapping[str, Any]] | Iterable[ToolFunction] | None
    approve: Approve | None
    max_rounds: int


class RegenerateKeywords(ConversationKeywords[F], total=False):
    """The keywords of `Conversation.regenerate`."""

    excerpts: str | Iterable[str] | None


class SendKeywords(RegenerateKeywords[F], total=False):
    """The keywords of `Conversation.send` and `Conversation.stream`."""

    tool_results: Mapping[str, object] | None
    continue_final_message: bool | None


class CompletionKeywords(GenerationKeywords, total=False):
    """The keywords of `completions.create`."""

    prompt: Required[str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]]
    suffix: str | None
    echo: bool | None
    logprobs: bool | int | None
    response_format: Mapping[str, Any] | None


class EmbeddingKeywords(TypedDict, total=False):
    """The keywords of `embeddings.create`, other than the one that decides its result's type."""

    input: Required[str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]]
    model: ModelName | None
    dimensions: int | None
    truncate: bool | None
    priority: Priority | None
    user: str | None
    extra_body: Mapping[str, Any] | None
    on_progress: Callable[[Progress], object] | None
    timeout: float | None


class RerankKeywords(TypedDict, total=False):
    """The keywords of `rerank`."""

    model: ModelName | None
    top_n: int | None
    normalize: bool | None
    truncate: bool | None
    priority: Priority | None
    max_tokens_per_doc: int | None
    on_progress: Callable[[Progress], object] | None
    timeout: float | None


class TokenizeKeywords(TypedDict, total=False):
    """The keywords that `tokenize` takes for a chat."""

    messages: Messages
    tools: Iterable[Mapping[str, Any]] | None
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool | None
