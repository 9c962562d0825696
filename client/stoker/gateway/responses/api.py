"""The routes of the Responses API, and the adapter that joins its parts."""

import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from stoker.gateway import openai
from stoker.gateway.adapter import (
    Adapter,
    Api,
    HttpError,
    StokerRequest,
    StokerResult,
    TokenCount,
    count_tokens,
)
from stoker.gateway.encoding import named_event
from stoker.gateway.history import leave_out_images, results_with_images
from stoker.gateway.responses.schema import Json
from stoker.gateway.responses.store import ResponseStore, StoredResponse
from stoker.gateway.responses.translation import Translation, not_stored
from stoker.gateway.responses.writer import ResponseWriter
from stoker.gateway.upstream import Upstream
from stoker_protocol.completions import (
    ChatCompletion,
    ChatCompletionChunk,
    Chunk,
    Delta,
    FinishReason,
    FunctionDelta,
    ToolCallDelta,
    Usage,
)
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.requests import ChatCompletionRequest
from stoker_protocol.settings import Limits

_REFERENCE = re.compile(rb'"(previous_response_)?id"')
# The fields of a chat request that an error may name, and where the caller wrote each.
_PARAMS = {
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}


def build_api(upstream: Upstream) -> Api:
    store = ResponseStore()

    async def retrieve_or_delete(request: Request) -> Response:
        response_id = request.path_params["id"]
        if (stored := store.find(request.user.name, response_id)) is None:
            return api.error_response(HttpError(404, not_stored(response_id), "not_found"))
        if request.method == "DELETE":
            store.delete(stored)
            return JSONResponse({"id": response_id, "object": "response", "deleted": True})
        if request.query_params.get("stream", "").lower() == "true":
            message = "Only a background response can be streamed again, and this is not one"
            return api.error_response(HttpError(400, message, param="stream"))
        return Response(stored.body, media_type="application/json")

    api = Api(
        prefix="/v1/responses",
        adapters={
            "/v1/responses": partial(ResponsesAdapter, upstream, store),
            "/v1/responses/input_tokens": partial(InputTokensAdapter, upstream, store),
        },
        error_body=lambda error: {"error": _error_object(error)},
        routes=[Route("/v1/responses/{id}", retrieve_or_delete, methods=["GET", "DELETE"])],
    )
    return api


class ResponsesAdapter(Adapter):
    """Translates `POST /v1/responses`, and stores the response before the caller sees its end."""

    def __init__(self, upstream: Upstream, store: ResponseStore, request_id: str) -> None:
        super().__init__(request_id)
        self._upstream, self._store = upstream, store
        self._finish_reason: FinishReason = "abort"
        self._streams = False
        # Without this, Codex adds its own estimate of past reasoning to `usage`.
        self.headers["x-reasoning-included"] = "true"

    def may_be_slow(self, data: bytes) -> bool:
        """A short body may refer to a long stored history."""
        return super().may_be_slow(data) or bool(_REFERENCE.search(data))

    def parse(self, data: bytes, limits: Limits) -> StokerRequest:
        translation, chat = self._translate(data, limits)
        self._writer = ResponseWriter(self.request_id, translation)
        self._streams, self._previous = chat.stream, translation.previous
        self._input_items = encode(translation.input_items) if translation.request.store else None
        return chat

    async def prepare(self, request: StokerRequest, entry: CatalogueEntry) -> StokerRequest:
        info = await self._upstream.model_info(entry) if self._tool_images else None
        if info and "vision" not in info.capabilities:
            self.ignore("input.output.input_image")
            leave_out_images(self._tool_images)
        return request

    def response(self, result: StokerResult) -> object:
        assert isinstance(result, ChatCompletion)
        [choice] = result.choices
        message, self._finish_reason = choice.message, choice.finish_reason
        calls = [
            ToolCallDelta(at, FunctionDelta(call.function.arguments, call.function.name), call.id)
            for at, call in enumerate(message.tool_calls or ())
        ]
        delta = Delta(None, message.content, message.reasoning_content, calls)
        logprobs = choice.logprobs.content if choice.logprobs and message.content else []
        reasoning_tokens = result.usage.completion_tokens_details.reasoning_tokens
        _ = [*self._writer.start(self.model), *self._writer.add(delta, logprobs[reasoning_tokens:])]
        self._finish(result.usage)
        return self._writer.response

    def events(self, chunk: Chunk) -> bytes:
        assert isinstance(chunk, ChatCompletionChunk)
        events = [*self._writer.start(self.model)]
        for choice in chunk.choices:
            is_content = all(token.part == "content" for token in choice.tokens)
            logprobs = choice.logprobs.content if choice.logprobs and is_content else []
            events += self._writer.add(choice.delta, logprobs)
            self._finish_reason = choice.finish_reason or self._finish_reason
        return _encode_events(events + self._finish(chunk.usage) if chunk.usage else events)

    def keep_alive(self) -> bytes:
        """Codex does not count a comment line as a sign of life, so this is a real event."""
        return _encode_events([*self._writer.start(self.model)] or [self._writer.in_progress()])

    def streams_error(self, error: HttpError) -> bool:
        """Codex compacts its history only if this error comes as an event, as OpenAI sends it."""
        return self._streams and error.code == "context_length_exceeded"

    def error_event(self, error: HttpError) -> bytes:
        code = "server_error" if error.status >= 500 else error.code or "invalid_prompt"
        failure = self._writer.fail(_error_object(error), code)
        return _encode_events([*self._writer.start(self.model), *failure])

    def _translate(self, data: bytes, limits: Limits) -> tuple[Translation, ChatCompletionRequest]:
        translation = Translation(data, limits, self, partial(self._store.find, self.client))
        chat = translation.chat_request()
        self._tool_images = results_with_images(chat.messages)
        return translation, chat

    def _finish(self, usage: Usage) -> list[Json]:
        writer = self._writer
        events = [*writer.finish(self._finish_reason, usage)]
        if self._input_items is not None:
            parts = (encode(writer.response), self._input_items, [*map(encode, writer.output)])
            self._store.add(StoredResponse(writer.id, self.client, *parts, self._previous))
        return events


class InputTokensAdapter(ResponsesAdapter):
    """Translates `POST /v1/responses/input_tokens`, which counts the prompt of the same request."""

    def parse(self, data: bytes, limits: Limits) -> StokerRequest:
        return count_tokens(self._translate(data, limits)[1])

    def response(self, result: StokerResult) -> object:
        assert isinstance(result, TokenCount)
        return {"object": "response.input_tokens", "input_tokens": result.input_tokens}


def _error_object(error: HttpError) -> Json:
    field = re.split(r"[.\[]", error.param or "")[0]
    code, param = error.details.get("code", error.code), _PARAMS.get(field, error.param)
    return openai.error_body(replace(error, code=code, param=param))["error"]


def _encode_events(events: Iterable[Json]) -> bytes:
    return b"".join(map(named_event, events))
