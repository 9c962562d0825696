"""The routes of the Responses API, and the adapter that joins its parts."""

import re
from functools import partial

from msgspec.json import encode
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from stoker.gateway.adapter import (
    STREAM_HEADERS,
    Adapter,
    Api,
    HttpError,
    StokerRequest,
    StokerResult,
    TokenCount,
    count_tokens,
)
from stoker.gateway.encoding import encode_in_blocks
from stoker.gateway.responses import background
from stoker.gateway.responses.background import BackgroundResponses
from stoker.gateway.responses.store import ResponseStore, StoredResponse
from stoker.gateway.responses.translation import Translation, not_stored
from stoker.gateway.responses.writer import (
    ResponseHeader,
    ResponseWriter,
    encode_events,
    error_object,
)
from stoker.gateway.upstream import Upstream
from stoker_protocol.completions import (
    ChatCompletion,
    ChatCompletionChunk,
    Chunk,
    Delta,
    FunctionDelta,
    ToolCallDelta,
)
from stoker_protocol.errors import AnswerNotFoundError, InvalidRequestError
from stoker_protocol.options import CatalogueEntry
from stoker_protocol.requests import ChatCompletionRequest
from stoker_protocol.results import DurableAnswer
from stoker_protocol.settings import Limits

_REFERENCE = re.compile(rb'"(previous_response_)?id"')


def build_api(upstream: Upstream) -> Api:
    store = ResponseStore()
    stored = StoredRoutes(upstream, store)
    return Api(
        prefix="/v1/responses",
        adapters={
            "/v1/responses": partial(ResponsesAdapter, upstream, store),
            "/v1/responses/input_tokens": partial(InputTokensAdapter, upstream, store),
        },
        error_body=lambda error: {"error": error_object(error)},
        routes=[
            Route("/v1/responses/{id}", stored.retrieve, methods=["GET"]),
            Route("/v1/responses/{id}", stored.delete, methods=["DELETE"]),
            Route("/v1/responses/{id}/cancel", stored.cancel, methods=["POST"]),
        ],
    )


class StoredRoutes:
    """The routes that name a response, which is in the store or else in the worker's journal."""

    def __init__(self, upstream: Upstream, store: ResponseStore) -> None:
        self._upstream, self._store = upstream, store

    async def retrieve(self, request: Request) -> Response:
        streams = request.query_params.get("stream", "").lower() == "true"
        if (responses := self._background_of(request)) is None:
            stored = self._find_stored(request)
            if streams:
                raise _not_background("streamed again", "stream")
            return Response(stored.body, media_type="application/json")
        answer = await responses.find(request.path_params["id"])
        if streams:
            events = responses.stream(answer, _starting_after(request))
            return StreamingResponse(events, headers=STREAM_HEADERS, media_type=Adapter.stream_type)
        body = await encode_in_blocks(await responses.retrieve(answer))
        return Response(b"".join(body), media_type="application/json")

    async def cancel(self, request: Request) -> Response:
        if (responses := self._background_of(request)) is None:
            self._find_stored(request)
            raise _not_background("cancelled", None)
        await responses.cancel(request.path_params["id"])
        return await self.retrieve(request)

    async def delete(self, request: Request) -> Response:
        response_id = request.path_params["id"]
        if (responses := self._background_of(request)) is None:
            self._store.delete(self._find_stored(request))
        else:
            if copy := self._store.find(request.user.name, response_id):
                self._store.delete(copy)
            await responses.delete(response_id)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    def _background_of(self, request: Request) -> BackgroundResponses | None:
        connection = self._upstream.journal_connection
        if connection and background.is_background(request.path_params["id"]):
            return BackgroundResponses(connection, request.user.name)
        return None

    def _find_stored(self, request: Request) -> StoredResponse:
        if stored := self._store.find(request.user.name, request.path_params["id"]):
            return stored
        raise AnswerNotFoundError(not_stored(request.path_params["id"]))


class ResponsesAdapter(Adapter):
    """Translates `POST /v1/responses`, and stores the response before the caller sees its end."""

    tool_image_path = "input.output.input_image"

    def __init__(self, upstream: Upstream, store: ResponseStore, request_id: str) -> None:
        super().__init__(request_id)
        self._upstream, self._store = upstream, store
        self._streams = False
        # Without this, Codex adds its own estimate of past reasoning to `usage`.
        self.headers["x-reasoning-included"] = "true"

    def may_be_slow(self, data: bytes) -> bool:
        """A short body may refer to a long stored history."""
        return super().may_be_slow(data) or bool(_REFERENCE.search(data))

    async def fetch_references(self, data: bytes) -> None:
        """Copy the background responses that the request may continue into the store."""
        if (connection := self._upstream.journal_connection) is None:
            return
        responses, find = BackgroundResponses(connection, self.client), self._store.find
        for each in background.mentioned_in(data):
            stored = None if find(self.client, each) else await responses.to_stored(each)
            if stored and not find(self.client, each):  # Another request may have been faster.
                self._store.add(stored)

    def parse(self, data: bytes, limits: Limits) -> StokerRequest:
        translation, chat = self._translate(data, limits)
        request = translation.request
        unique_id = background.ID_MARK * request.background + self.request_id
        self._header = ResponseHeader.of(unique_id, translation)
        self._writer = ResponseWriter(self._header)
        self._streams, self._previous = chat.stream, translation.previous
        # A background response outlives the store, so it has its own copy of the earlier turns.
        items = translation.items if request.background else translation.input_items
        self._input_items = encode(items) if request.store else None
        if request.background:
            if self._upstream.journal_connection is None:
                message = "A cluster has no journal, and so no background responses. Use `stream`."
                raise InvalidRequestError(message, param="background")
            chat.durable = self._writer.id
        return chat

    async def prepare(self, request: StokerRequest, entry: CatalogueEntry) -> StokerRequest:
        if isinstance(request, ChatCompletionRequest):
            self._header.model = self.model
            if request.durable and self._input_items:
                self.journal_metadata = background.pack_metadata(self._header, self._input_items)
        return request

    def response(self, result: StokerResult) -> object:
        if isinstance(result, DurableAnswer):
            return self._writer.response
        assert isinstance(result, ChatCompletion)
        [choice] = result.choices
        message, writer = choice.message, self._writer
        calls = [
            ToolCallDelta(at, FunctionDelta(call.function.arguments, call.function.name), call.id)
            for at, call in enumerate(message.tool_calls or ())
        ]
        delta = Delta(None, message.content, message.reasoning_content, calls)
        logprobs = choice.logprobs.content if choice.logprobs and message.content else []
        reasoning_tokens = result.usage.completion_tokens_details.reasoning_tokens
        _ = [*writer.start(), *writer.add(delta, logprobs[reasoning_tokens:])]
        _ = [*writer.finish(choice.finish_reason, result.usage)]
        self._store_response()
        return writer.response

    def events(self, chunk: Chunk) -> bytes:
        assert isinstance(chunk, ChatCompletionChunk)
        events = [*self._writer.start(), *self._writer.add_chunk(chunk)]
        if chunk.usage:
            self._store_response()
        return encode_events(events)

    def keep_alive(self) -> bytes:
        """Codex does not count a comment line as a sign of life, so this is a real event.

        A background response cannot have one, as its events must be the same in every stream.
        """
        if started := [*self._writer.start()]:
            return encode_events(started)
        if self._header.background:
            return background.KEEP_ALIVE
        return encode_events([self._writer.in_progress()])

    def streams_error(self, error: HttpError) -> bool:
        """Codex compacts its history only if this error comes as an event, as OpenAI sends it."""
        return self._streams and error.code == "context_length_exceeded"

    def error_event(self, error: HttpError) -> bytes:
        return encode_events([*self._writer.start(), *self._writer.fail(error)])

    def _translate(self, data: bytes, limits: Limits) -> tuple[Translation, ChatCompletionRequest]:
        translation = Translation(data, limits, self, partial(self._store.find, self.client))
        return translation, translation.chat_request()

    def _store_response(self) -> None:
        writer = self._writer
        if self._input_items is not None and not self._header.background:
            parts = (encode(writer.response), self._input_items, [*map(encode, writer.output)])
            self._store.add(StoredResponse(writer.id, self.client, *parts, self._previous))


class InputTokensAdapter(ResponsesAdapter):
    """Translates `POST /v1/responses/input_tokens`, which counts the prompt of the same request."""

    def parse(self, data: bytes, limits: Limits) -> StokerRequest:
        return count_tokens(self._translate(data, limits)[1])

    def response(self, result: StokerResult) -> object:
        assert isinstance(result, TokenCount)
        return {"object": "response.input_tokens", "input_tokens": result.input_tokens}


def _not_background(action: str, param: str | None) -> InvalidRequestError:
    message = f"Only a background response can be {action}, and this is not one"
    return InvalidRequestError(message, param=param)


def _starting_after(request: Request) -> int:
    if not re.fullmatch(
        r"-1|[0-9]{1,18}", given := request.query_params.get("starting_after", "-1")
    ):
        message = "`starting_after` must be the `sequence_number` of an event"
        raise InvalidRequestError(message, param="starting_after")
    return int(given)
