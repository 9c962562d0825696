"""OpenAI's API: chat completions, text completions, embeddings and the list of models."""

import time
from functools import partial
from typing import Any, Self, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from stoker.gateway.adapter import Adapter, Api, HttpError, StokerRequest, StokerResult, TokenCount
from stoker.gateway.custom_tools import InputDecoder
from stoker.gateway.lenient import custom_tool_names, uses_old_functions
from stoker.gateway.upstream import Upstream
from stoker_protocol.codec import decode_json
from stoker_protocol.completions import (
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    Chunk,
)
from stoker_protocol.embeddings import EmbeddingRequest
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.requests import Body, ChatCompletionRequest, CompletionRequest
from stoker_protocol.results import DurableAnswer
from stoker_protocol.settings import Limits

C = TypeVar("C", ChatChoice, ChatChunkChoice)

_DONE = b"data: [DONE]\n\n"


def build_api(upstream: Upstream) -> Api:
    created = int(time.time())

    async def describe(entry: CatalogueEntry) -> dict[str, object]:
        model = {"id": entry.model_id, "object": "model", "created": created, "owned_by": "stoker"}
        if info := await upstream.model_info(entry):
            # Clients look for the size under OpenRouter's name, or under vLLM's.
            model["context_length"] = model["max_model_len"] = info.context_size
            model["capabilities"] = info.capabilities
        return model

    async def list_models(_: Request) -> Response:
        models = [await describe(each) for each in await upstream.models()]
        return JSONResponse({"object": "list", "data": models})

    async def retrieve_model(request: Request) -> Response:
        return JSONResponse(await describe(await upstream.find_model(request.path_params["name"])))

    return Api(
        prefix="",  # Paths that belong to no other API get OpenAI's errors.
        adapters={
            "/v1/chat/completions": partial(OpenAIAdapter, ChatCompletionRequest),
            "/v1/completions": partial(OpenAIAdapter, CompletionRequest),
            "/v1/embeddings": partial(OpenAIAdapter, EmbeddingRequest),
        },
        error_body=error_body,
        routes=[Route("/v1/models", list_models), Route("/v1/models/{name:path}", retrieve_model)],
    )


class OpenAIAdapter(Adapter):
    """Has little to translate, because Stoker's own requests and results have OpenAI's shape."""

    def __init__(self, request_type: type[Body | EmbeddingRequest], request_id: str) -> None:
        super().__init__(request_id)
        self._request_type = request_type
        self._include_usage = False
        self._calls: CallRewriter | None = None

    def parse(self, data: bytes, limits: Limits) -> StokerRequest:
        body = decode_json(data, limits)
        request = self.read_request(body, self._request_type)
        if isinstance(request, ChatCompletionRequest):
            self._calls = CallRewriter.for_request(body)
        self._include_usage = not isinstance(request, EmbeddingRequest) and request.include_usage
        return request

    def response(self, result: StokerResult) -> object:
        assert not isinstance(result, TokenCount | DurableAnswer)
        result.model = self.model
        if self._calls and isinstance(result, ChatCompletion):
            result.choices = [*map(self._calls.rewrite, result.choices)]
        return result

    def events(self, chunk: Chunk) -> bytes:
        if self._calls and isinstance(chunk, ChatCompletionChunk):
            chunk = msgspec.structs.replace(
                chunk, choices=[*map(self._calls.rewrite, chunk.choices)]
            )
        event = msgspec.structs.asdict(chunk)
        event["model"] = self.model
        event["choices"] = [*map(msgspec.structs.asdict, chunk.choices)]
        for choice in event["choices"]:
            del choice["tokens"]  # Stoker's own field, which a client needs only to resume.
            if choice["matched_stop"] is None:
                del choice["matched_stop"]
        if not self._include_usage:
            del event["usage"]
        return _event(event) + _DONE if chunk.usage else _event(event)

    def keep_alive(self) -> bytes:
        return b": working\n\n"

    def error_event(self, error: HttpError) -> bytes:
        return _event(error_body(error)) + _DONE


class CallRewriter:
    """Gives an answer's function calls the shape of custom tool calls, or of `function_call`."""

    def __init__(self, custom_names: set[str], *, old_functions: bool) -> None:
        self._custom_names, self._old_functions = custom_names, old_functions
        self._decoders: dict[int, InputDecoder | None] = {}
        """By choice, the decoder of its latest call, if that is to a custom tool."""

    @classmethod
    def for_request(cls, body: dict[str, Any]) -> Self | None:
        """Return None if the request's calls need no rewriting."""
        names, old_functions = custom_tool_names(body), uses_old_functions(body)
        return cls(names, old_functions=old_functions) if names or old_functions else None

    def rewrite(self, choice: C) -> C:
        field = "message" if isinstance(choice, ChatChoice) else "delta"
        message = msgspec.to_builtins(getattr(choice, field))
        changes: dict[str, Any] = {field: message}
        if self._old_functions and choice.finish_reason == "tool_calls":
            changes["finish_reason"] = "function_call"
        if self._old_functions and "tool_calls" in message:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        for call in message.get("tool_calls", ()):
            self._rewrite_custom_call(call, choice.index)
        return msgspec.structs.replace(choice, **changes)

    def _rewrite_custom_call(self, call: dict[str, Any], choice: int) -> None:
        if name := call["function"].get("name"):
            self._decoders[choice] = InputDecoder() if name in self._custom_names else None
        if decoder := self._decoders[choice]:
            call["custom"] = {"input": decoder.feed(call.pop("function")["arguments"])}
            if name:
                call["type"], call["custom"]["name"] = "custom", name


def error_body(error: HttpError) -> dict[str, dict[str, object]]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    kind = "rate_limit_error" if error.status == 429 else kind
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }


def _event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"
