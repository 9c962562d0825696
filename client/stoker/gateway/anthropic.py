"""Anthropic's API: messages, token counts and the list of models."""

from collections.abc import Iterator
from datetime import UTC, datetime

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match, Route
from starlette.types import Scope

from stoker.gateway.adapter import (
    Adapter,
    Api,
    HttpError,
    StokerRequest,
    StokerResult,
    TokenCount,
    bearer_tokens,
    count_tokens,
)
from stoker.gateway.anthropic_request import Json, RequestTranslator
from stoker.gateway.encoding import arguments_object, named_event
from stoker.gateway.upstream import Upstream
from stoker_protocol.codec import decode_json
from stoker_protocol.completions import (
    ChatChoice,
    ChatChunkChoice,
    ChatCompletion,
    ChatCompletionChunk,
    Chunk,
    Delta,
    Usage,
)
from stoker_protocol.errors import InvalidRequestError
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.requests import ChatCompletionRequest
from stoker_protocol.settings import Limits

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


def build_api(upstream: Upstream) -> Api:
    created_at = datetime.now(UTC).isoformat(timespec="seconds")

    async def describe(entry: CatalogueEntry) -> Json:
        info = await upstream.model_info(entry)
        names = {"type": "model", "id": entry.model_id, "display_name": entry.model_id}
        sizes = dict.fromkeys(["max_input_tokens", "max_tokens"], info and info.context_size)
        return names | {"created_at": created_at, "lifecycle": "active"} | sizes

    async def list_models(_: Request) -> Response:
        models = [await describe(each) for each in await upstream.models()]
        first, last = (models[0]["id"], models[-1]["id"]) if models else (None, None)
        return JSONResponse({"data": models, "has_more": False, "first_id": first, "last_id": last})

    async def retrieve_model(request: Request) -> Response:
        return JSONResponse(await describe(await upstream.find_model(request.path_params["name"])))

    return Api(
        prefix="/v1/messages",
        adapters={"/v1/messages": MessagesAdapter, "/v1/messages/count_tokens": CountAdapter},
        error_body=error_body,
        routes=[
            _ModelsRoute("/v1/models", list_models),
            _ModelsRoute("/v1/models/{name:path}", retrieve_model),
        ],
        read_keys=lambda headers: [*headers.getlist("x-api-key"), *bearer_tokens(headers)],
        claims=_asks_for_models,
    )


def _asks_for_models(scope: Scope) -> bool:
    """OpenAI's API has the same paths, so only this header tells the two apart."""
    is_models = scope.get("path", "").startswith("/v1/models")
    return is_models and "anthropic-version" in Headers(scope=scope)


class _ModelsRoute(Route):
    """A route that leaves the requests of OpenAI's clients to OpenAI's route."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return super().matches(scope) if _asks_for_models(scope) else (Match.NONE, {})


class MessagesAdapter(Adapter):
    """Translates `/v1/messages`. A stream has one content block open at a time."""

    tool_image_path = "messages.content.image"

    def __init__(self, request_id: str) -> None:
        super().__init__(request_id)
        self.headers["request-id"] = request_id
        self._max_tokens: int | None = None
        self._started = False
        self._block_index = -1
        self._block_type: str | None = None

    def parse(self, data: bytes, limits: Limits) -> StokerRequest:
        chat = self._translate(data, limits)
        if self._max_tokens is None:
            message = "Object missing required field `max_tokens`"
            raise InvalidRequestError(message, param="max_tokens")
        return chat

    def response(self, result: StokerResult) -> object:
        assert isinstance(result, ChatCompletion)
        choice, content = result.choices[0], list[Json]()
        if thinking := choice.message.reasoning_content:
            content.append({"type": "thinking", "thinking": thinking, "signature": self._signature})
        if text := choice.message.content:
            content.append({"type": "text", "text": text})
        for call in choice.message.tool_calls or ():
            arguments = arguments_object(call.function.arguments)
            content.append(_tool_use(call.id, call.function.name, arguments or {}))
        message = self._message(content if self._max_tokens else [], result.usage)
        return message | self._stop_fields(choice, result.usage)

    def events(self, chunk: Chunk) -> bytes:
        assert isinstance(chunk, ChatCompletionChunk)
        (choice,), events = chunk.choices, [*self._start()]
        if self._max_tokens:
            events += self._delta_events(choice.delta)
        if usage := chunk.usage:
            delta = self._stop_fields(choice, usage)
            events += self._close_block()
            events.append(_event("message_delta", delta=delta, usage=self._usage(usage)))
            events.append(_event("message_stop"))
        return b"".join(events)

    def keep_alive(self) -> bytes:
        return b"".join([*self._start(), _event("ping")])

    def error_event(self, error: HttpError) -> bytes:
        return _event("error", error=error_body(error)["error"])

    def _translate(self, data: bytes, limits: Limits) -> ChatCompletionRequest:
        translator = RequestTranslator(self, decode_json(data, limits))
        self._max_tokens = translator.request.max_tokens
        return self.read_request(translator.chat_fields(), ChatCompletionRequest)

    @property
    def _signature(self) -> str:
        """Any text will do, but clients drop a thinking block that has none from their history."""
        return self.request_id

    def _message(self, content: list[Json], usage: Usage) -> Json:
        return {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(usage),
        }

    def _usage(self, usage: Usage) -> Json:
        """Here `input_tokens` excludes the cached tokens.

        Clients read a 0 in `message_delta` as "unchanged", and would count the prompt twice.
        """
        cached = min(usage.prompt_tokens_details.cached_tokens, max(usage.prompt_tokens - 1, 0))
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": usage.completion_tokens if self._max_tokens else 0,
            "extra": usage.extra,
        }

    def _stop_fields(self, choice: ChatChoice | ChatChunkChoice, usage: Usage) -> Json:
        if not self._max_tokens:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if choice.matched_stop is not None:
            reason = "stop_sequence"
        elif choice.finish_reason == "length" and usage.completion_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reasons = {"stop": "end_turn", "tool_calls": "tool_use"}
            reason = reasons.get(choice.finish_reason or "", "max_tokens")
        return {"stop_reason": reason, "stop_sequence": choice.matched_stop}

    def _start(self) -> Iterator[bytes]:
        if not self._started:
            self._started = True
            usage = Usage.of(self.usage().prompt_tokens, 0)
            yield _event("message_start", message=self._message([], usage))

    def _delta_events(self, delta: Delta) -> Iterator[bytes]:
        if delta.reasoning_content:
            if self._block_type != "thinking":
                yield from self._open_block({"type": "thinking", "thinking": "", "signature": ""})
            yield self._block_delta("thinking_delta", thinking=delta.reasoning_content)
        if delta.content:
            if self._block_type != "text":
                yield from self._open_block({"type": "text", "text": ""})
            yield self._block_delta("text_delta", text=delta.content)
        for call in delta.tool_calls or ():
            if call.id and call.function.name:
                yield from self._open_block(_tool_use(call.id, call.function.name, {}))
            yield self._block_delta("input_json_delta", partial_json=call.function.arguments)

    def _open_block(self, block: Json) -> Iterator[bytes]:
        yield from self._close_block()
        self._block_index, self._block_type = self._block_index + 1, block["type"]
        yield _event("content_block_start", index=self._block_index, content_block=block)

    def _close_block(self) -> Iterator[bytes]:
        if self._block_type == "thinking":
            yield self._block_delta("signature_delta", signature=self._signature)
        if self._block_type:
            yield _event("content_block_stop", index=self._block_index)

    def _block_delta(self, kind: str, **fields: str) -> bytes:
        delta = {"type": kind, **fields}
        return _event("content_block_delta", index=self._block_index, delta=delta)


class CountAdapter(MessagesAdapter):
    """Translates `/v1/messages/count_tokens`, which counts the prompt of the same request."""

    def parse(self, data: bytes, limits: Limits) -> StokerRequest:
        return count_tokens(self._translate(data, limits))

    def response(self, result: StokerResult) -> object:
        assert isinstance(result, TokenCount)
        return {"input_tokens": result.input_tokens}


def error_body(error: HttpError) -> Json:
    message = error.message
    if error.code == "context_length_exceeded":
        # Claude Code compacts its history when it sees these words, and reads the two numbers.
        tokens, limit = error.details["prompt_tokens"], error.details["limit"]
        message = f"prompt is too long: {tokens} tokens > {limit} maximum. {message}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _tool_use(call_id: str, name: str, arguments: object) -> Json:
    tool_use_id = f"toolu_{call_id.removeprefix('call_')}"
    return {"type": "tool_use", "id": tool_use_id, "name": name, "input": arguments}


def _event(kind: str, **fields: object) -> bytes:
    return named_event({"type": kind, **fields})
