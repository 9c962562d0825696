"""Translates the bodies of Ollama's API to Stoker's requests."""

import re
from typing import Any

from msgspec import Struct

from stoker.gateway.adapter import Adapter
from stoker_protocol.embeddings import EmbeddingRequest
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.requests import ChatCompletionRequest, CompletionRequest

Json = dict[str, Any]

# Go's durations such as "1h30m", with days, which Zed documents, and with bare seconds.
_DURATION = re.compile(r"[+-]?(?:[\d.]++(?:[nuµm]?s|[mhd])?)++")
# Code completion plugins send this template in place of `raw`.
_BARE_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


class ModelRequest(Struct):
    """The fields of every request that needs a model in memory."""

    model: str = ""
    options: Json = {}
    keep_alive: float | str = -1

    def __post_init__(self) -> None:
        if isinstance(self.keep_alive, str) and not _DURATION.fullmatch(self.keep_alive):
            raise ValueError('`keep_alive` must be seconds, or a duration such as "5m"')

    @property
    def unloads(self) -> bool:
        """Whether `keep_alive` is zero, in any unit."""
        given = self.keep_alive
        return not re.search("[1-9]", given) if isinstance(given, str) else given == 0


class _GenerationRequest(ModelRequest):
    """The fields that `/api/chat` and `/api/generate` share."""

    stream: bool = True
    format: str | Json = ""
    think: bool | str = ""
    logprobs: bool = False
    top_logprobs: int = 0


class ChatRequest(_GenerationRequest):
    """The body of `/api/chat`."""

    messages: list[Json] = []
    tools: list[Json] = []


class GenerateRequest(_GenerationRequest):
    """The body of `/api/generate`."""

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: list[str] = []


class EmbedRequest(ModelRequest):
    """The body of `/api/embed`."""

    input: str | list[str] = ""
    truncate: bool = True
    dimensions: int = 0


class LegacyEmbedRequest(ModelRequest):
    """The body of `/api/embeddings`, which takes one text."""

    prompt: str = ""


class Options(Struct):
    """The `options` that Stoker has. All but `num_ctx` are for sampling."""

    num_ctx: int = 0
    num_predict: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repeat_penalty: float | None = None


class _Message(Struct):
    """One message of `/api/chat`."""

    role: str
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[Json] = []
    tool_name: str = ""
    name: str = ""
    """What Ollama's early examples called `tool_name`."""
    tool_call_id: str = ""


def read_options(adapter: Adapter, body: ModelRequest) -> Options:
    """Ollama takes any number for a count, so clients send 2048.0."""
    fields = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in body.options.items()
    }
    return adapter.read_object(fields, Options, "options")


def chat_request(adapter: Adapter, body: ChatRequest, options: Options) -> ChatCompletionRequest:
    messages = [
        adapter.read_object(each, _Message, f"messages[{i}]", ("id",))
        for i, each in enumerate(body.messages)
    ]
    last = messages[-1]
    ends_in_answer = last.role.lower() == "assistant" and not last.tool_calls
    if ends_in_answer and not (last.content or last.thinking) and len(messages) > 1:
        messages, ends_in_answer = messages[:-1], False  # A chat app's placeholder for the answer.
    tools = [each | {"type": each.get("type") or "function"} for each in body.tools]
    # Ollama continues a last assistant message, which Open WebUI's "Continue" button relies on.
    return _chat(
        adapter, body, options, messages, tools=tools, continue_final_message=ends_in_answer
    )


def generate_request(
    adapter: Adapter, body: GenerateRequest, options: Options, *, has_template: bool = True
) -> ChatCompletionRequest | CompletionRequest:
    """A prompt is a user's message, unless the request or the model rules out a chat template."""
    is_bare = _BARE_TEMPLATE.fullmatch(body.template)
    if body.template and not is_bare:
        adapter.ignore("template")
    if has_template and not (body.raw or body.suffix or is_bare):
        system = [_Message("system", body.system)] if body.system else []
        messages = [*system, _Message("user", body.prompt, images=body.images)]
        return _chat(adapter, body, options, messages)
    if body.images:
        message = "`images` need a model's chat template, and so no `raw` or `suffix`"
        raise InvalidRequestError(message, param="images")
    adapter.ignore(*(name for name in ("system", "think") if getattr(body, name)))
    fields = _generation_fields(body, options) | {"prompt": body.prompt, "suffix": body.suffix}
    return adapter.read_request(fields, CompletionRequest)


def embedding_request(adapter: Adapter, body: EmbedRequest) -> EmbeddingRequest:
    """Ollama embeds an empty text in a batch, which Stoker would refuse, so it becomes a space."""
    texts = [body.input] if isinstance(body.input, str) else [each or " " for each in body.input]
    fields: Json = {"model": body.model or None, "input": texts, "truncate": body.truncate}
    fields["dimensions"] = body.dimensions or None
    return adapter.read_request(fields, EmbeddingRequest)


def _chat(
    adapter: Adapter,
    body: _GenerationRequest,
    options: Options,
    messages: list[_Message],
    **fields: object,
) -> ChatCompletionRequest:
    call_ids = {str(call.get("id")) for each in messages for call in each.tool_calls}
    fields["messages"] = [_message_fields(each, call_ids) for each in messages]
    fields["think"] = None if body.think == "" else body.think
    fields |= _generation_fields(body, options)
    return adapter.read_request(fields, ChatCompletionRequest)


def _message_fields(message: _Message, call_ids: set[str]) -> Json:
    """Clients often drop the ids of calls. A result is then matched by its name and its order."""
    # An image has no media type here, and the worker finds the format in the data.
    urls = (each if each.startswith("data:") else f"data:;base64,{each}" for each in message.images)
    parts: list[Json] = [{"type": "image_url", "image_url": url} for url in urls]
    parts += [{"type": "text", "text": message.content}] if message.content else []
    return {
        "role": message.role.lower(),
        "content": parts if message.images else message.content,
        "name": message.tool_name or message.name or None,
        "reasoning_content": message.thinking or None,
        "tool_calls": message.tool_calls or None,
        "tool_call_id": message.tool_call_id if message.tool_call_id in call_ids else None,
    }


def _generation_fields(body: _GenerationRequest, options: Options) -> Json:
    sampling = {name: getattr(options, name) for name in options.__struct_fields__}
    del sampling["num_ctx"]
    return sampling | {
        "num_predict": options.num_predict or None,
        "model": body.model or None,
        "stream": body.stream,
        "response_format": _response_format(body.format),
        "logprobs": body.logprobs,
        "top_logprobs": body.top_logprobs or None,
    }


def _response_format(given: str | Json) -> Json | None:
    if isinstance(given, dict):
        return {"type": "json_object", "schema": given or None}
    if given not in ("", "json"):
        raise InvalidRequestError('`format` must be "json" or a JSON Schema', param="format")
    return {"type": "json_object"} if given else None
