"""OpenAI's request bodies, with Stoker's own fields."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from stoker_protocol.completions import ToolCall
from stoker_protocol.formats import Function, NamedToolChoice, ResponseFormat, Tool, ToolChoice
from stoker_protocol.options import AnswerName, Name, Positive, Priority, Sampling

_MAX_PREDICTION_LENGTH = 2**21

Role = Literal["system", "developer", "user", "assistant", "tool"]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
Texts = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
"""One text or several, each as a string or as token ids."""


def split_texts(texts: Texts, param: str) -> list[str | list[int]]:
    if isinstance(texts, str):
        return [texts]
    if len(set(map(type, texts))) > 1:
        raise ValueError(f"`{param}` mixes strings, token ids and lists of token ids")
    several = [each for each in texts if not isinstance(each, int)]
    return several or [[each for each in texts if isinstance(each, int)]]


class TextPart(Struct, tag="text"):
    """A text part of a message's content."""

    text: str


class ImageUrl(Struct):
    """An image's data URL, in OpenAI's object form."""

    url: str


class ImagePart(Struct, tag="image_url"):
    """An image part of a message's content."""

    image_url: ImageUrl | str

    def __post_init__(self) -> None:
        if not self.url.startswith("data:"):
            raise ValueError("An image must be a data URL: no URL is fetched, and no path is read")

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class Message(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """One message of a chat request."""

    role: Role
    content: str | list[TextPart | ImagePart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content):
            raise ValueError("Only an assistant message has `tool_calls` or `reasoning_content`")
        if self.content is None and not self.tool_calls and not self.reasoning_content:
            raise ValueError("Object missing required field `content`")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("A tool message, and no other, needs a `tool_call_id`")

    @property
    def parts(self) -> list[TextPart | ImagePart]:
        return self.content if isinstance(self.content, list) else [TextPart(self.content or "")]

    @property
    def can_be_continued(self) -> bool:
        is_text = not self.tool_calls and all(isinstance(each, TextPart) for each in self.parts)
        return self.role == "assistant" and is_text


class StreamOptions(Struct):
    """OpenAI's `stream_options`."""

    include_usage: bool | None = None


class Prediction(Struct):
    """OpenAI's predicted output: text that the answer is expected to repeat in large part."""

    content: str | list[TextPart]
    type: Literal["content"] = "content"

    def __post_init__(self) -> None:
        if len(self.text) > _MAX_PREDICTION_LENGTH:
            raise ValueError(f"A prediction may have at most {_MAX_PREDICTION_LENGTH:,} characters")

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(each.text for each in parts)


class GenerationRequest(Sampling, kw_only=True):
    """The fields that chats and text completions share."""

    model: Name | None = None
    n: Positive = 1
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    top_logprobs: TopLogprobs | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    priority: Priority | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    durable: AnswerName | None = None
    """The name under which the answer is journaled, so that it outlives its client."""

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def choice_count(self) -> int:
        return self.n

    @property
    def only_echoes(self) -> bool:
        """Whether the request generates no tokens, and only echoes its prompt."""
        return (self.max_completion_tokens or self.max_tokens) == 0


class ChatCompletionRequest(GenerationRequest, kw_only=True):
    """The body of a chat completion request."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    logprobs: bool = False
    tools: Annotated[list[Tool], Meta(max_length=256)] = []
    tool_choice: ToolChoice = "auto"
    allowed_tools: Annotated[list[str], Meta(max_length=256)] | None = None
    """The functions that may be called. The prompt still has all `tools`, so it stays cached."""
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Meta(pattern=r"^[a-z_]{1,32}\Z")] | None = None
    max_reasoning_tokens: Annotated[int, Meta(ge=0)] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")
        names = [tool.function.name for tool in self.tools]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"`tools` has two functions named {duplicates[0]!r}")
        offered = ", ".join(names) or "none"
        if lacking := [name for name in self.allowed_tools or () if name not in names]:
            raise ValueError(f"`allowed_tools` has {lacking[0]!r}, which `tools` lacks: {offered}")
        if self.must_call and not self.callable_functions:
            raise ValueError(f"`tool_choice` asks for a function that `tools` lacks: {offered}")
        if self.continue_final_message and not self.messages[-1].can_be_continued:
            raise ValueError(
                "`continue_final_message` needs the last message to be the assistant's, without"
                " tool calls or images"
            )

    @property
    def images(self) -> dict[str, str]:
        """Each image's data URL, in order, keyed by its path in the request."""
        return {
            f"messages[{i}].content[{j}]": part.url
            for i, message in enumerate(self.messages)
            for j, part in enumerate(message.parts)
            if isinstance(part, ImagePart)
        }

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_functions(self) -> list[Function]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if self.allowed_tools is not None:
            functions = [each for each in functions if each.name in self.allowed_tools]
        if isinstance(chosen := self.tool_choice, NamedToolChoice):
            return [each for each in functions if each.name == chosen.function.name]
        return functions

    @property
    def alternatives(self) -> int | None:
        """The number of top logprobs to report for each token, or None if logprobs are off."""
        return (self.top_logprobs or 0) if self.logprobs else None


class CompletionRequest(GenerationRequest, kw_only=True):
    """The body of a text completion request."""

    prompt: Texts
    suffix: str | None = None
    logprobs: bool | TopLogprobs = False
    echo: bool = False
    max_tokens: Annotated[int, Meta(ge=0)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        split_texts(self.prompt, "prompt")
        if self.top_logprobs and self.logprobs is False:
            raise ValueError("`top_logprobs` needs `logprobs`")
        if self.only_echoes and not self.echo:
            raise ValueError("`max_tokens` must be 1 or more, unless `echo` is true")
        if self.echo and self.suffix:
            raise ValueError("`echo` cannot be used with `suffix`")

    @property
    def prompts(self) -> list[str | list[int]]:
        return split_texts(self.prompt, "prompt")

    @property
    def choice_count(self) -> int:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return self.n * (1 if is_one else len(self.prompt))

    @property
    def alternatives(self) -> int | None:
        if self.logprobs is False:
            return None
        return self.top_logprobs or (0 if self.logprobs is True else self.logprobs)


Body = ChatCompletionRequest | CompletionRequest


# OpenAI's fields that never change the output.
_IGNORED_FIELDS = frozenset(
    {
        "annotations",
        "metadata",
        "parsed",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
# Values that have no effect, mostly for OpenAI fields that Stoker does not support.
_NO_OP_VALUES: dict[str, list[object]] = {
    "best_of": [1],
    "echo": [False],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    "stop": [""],
}


def without_ignored_fields(body: Any) -> Any:
    """Drop a raw body's fields that have no effect, so that the rest can be validated strictly."""
    if not isinstance(body, dict):
        return body
    kept = {
        name: value
        for name, value in body.items()
        if value is not None
        and name not in _IGNORED_FIELDS
        and value not in _NO_OP_VALUES.get(name, ())
    }
    if isinstance(kept.get("messages"), list):
        kept["messages"] = [*map(_normalized_message, kept["messages"])]
    return kept


def _normalized_message(message: Any) -> Any:
    message = without_ignored_fields(message)
    # vLLM and Ollama name past reasoning `reasoning`. Some servers send it under both names.
    if isinstance(message, dict) and "reasoning" in message:
        reasoning = message.pop("reasoning")
        message["reasoning_content"] = message.get("reasoning_content") or reasoning
    return message
