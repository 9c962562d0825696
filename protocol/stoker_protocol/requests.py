"""OpenAI's request bodies, with Stoker's own fields."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stoker_protocol.options import Name, Positive, Priority, Sampling

Role = Literal["system", "developer", "user", "assistant"]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]


class TextPart(Struct, tag="text"):
    text: str


class Message(Struct, omit_defaults=True, forbid_unknown_fields=True):
    role: Role
    content: str | list[TextPart]
    name: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part.text for part in self.content)


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationRequest(Sampling, kw_only=True):
    """The fields that chats and text completions share."""

    model: Name | None = None
    n: Positive = 1
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    top_logprobs: TopLogprobs | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    priority: Priority | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def choice_count(self) -> int:
        return self.n


class ChatCompletionRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")

    @property
    def alternatives(self) -> int | None:
        """How many runners-up to report with each token's logprob. None reports nothing."""
        return (self.top_logprobs or 0) if self.logprobs else None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    suffix: str | None = None
    logprobs: bool | TopLogprobs = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.prompt, list) and len(set(map(type, self.prompt))) > 1:
            raise ValueError("`prompt` mixes strings, token ids and lists of token ids")
        if self.top_logprobs and self.logprobs is False:
            raise ValueError("`top_logprobs` needs `logprobs`")

    @property
    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several = [each for each in self.prompt if not isinstance(each, int)]
        return several or [[each for each in self.prompt if isinstance(each, int)]]

    @property
    def choice_count(self) -> int:
        return self.n * len(self.prompts)

    @property
    def alternatives(self) -> int | None:
        if self.logprobs is False:
            return None
        return self.top_logprobs or (0 if self.logprobs is True else self.logprobs)


Body = ChatCompletionRequest | CompletionRequest

# OpenAI's fields that never change the output.
_INERT = frozenset(
    {
        "annotations",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
# OpenAI's fields that Stoker lacks, with the values that ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "stop": [""],
    "tool_calls": [[]],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}


def without_noise(body: Any) -> Any:
    """Drop the fields of an unvalidated body that mean nothing, so the rest can be strict."""
    if not isinstance(body, dict):
        return body
    kept = {
        name: value
        for name, value in body.items()
        if value is not None and name not in _INERT and value not in _NEUTRAL.get(name, ())
    }
    if isinstance(kept.get("messages"), list):
        kept["messages"] = [without_noise(message) for message in kept["messages"]]
    return kept
