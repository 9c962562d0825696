"""The path of every HTTP request that runs a model: admit, parse, run on a worker, reply."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio.lowlevel
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from stoker.config.file import Config
from stoker.core.call import Call, new_id
from stoker.core.client_state import ClientState
from stoker.core.connection import Connection
from stoker.core.durable import DurableCall
from stoker.core.generation import GenerationCall
from stoker.core.logs import log
from stoker.core.unary import UnaryCall
from stoker.gateway.access import ApiKeys, Caller
from stoker.gateway.adapter import (
    STREAM_HEADERS,
    Adapter,
    Command,
    HttpError,
    StokerRequest,
    TokenCount,
    TokenCountRequest,
    journal_namespace,
)
from stoker.gateway.encoding import CompactEmbedding, CompactGeneration, encode_in_blocks
from stoker.gateway.history import leave_out_images
from stoker.gateway.limits import Allocation, BodyReader, Quota
from stoker.gateway.telemetry import Telemetry
from stoker.gateway.upstream import Upstream
from stoker_protocol.completions import ChatCompletion, Chunk, Usage
from stoker_protocol.embeddings import EmbeddingRequest
from stoker_protocol.errors import StokerError
from stoker_protocol.messages import (
    ChatParams,
    ChatStreamInit,
    Rerank,
    RerankParams,
    Tokenize,
    TokenizeParams,
)
from stoker_protocol.options import ChatOptions, with_defaults
from stoker_protocol.requests import ChatCompletionRequest, GenerationRequest
from stoker_protocol.rerank import RerankRequest, RerankResponse
from stoker_protocol.results import Capability, DurableAnswer

# The worker sends a stream's chunks in batches, because on a CPU each message takes time from the
# model. Ten batches a second still look like a smooth stream.
_GATHER_SECONDS_ALONE, _GATHER_SECONDS_SHARED = 0.05, 0.1
_KEEP_ALIVE_SECONDS = 1.0
_CAPABILITY_BY_REQUEST: dict[type, Capability] = {
    EmbeddingRequest: "embeddings",
    RerankRequest: "rerank",
}


class RequestHandler:
    """The ASGI endpoint of every route that has an adapter."""

    def __init__(
        self, upstream: Upstream, config: Config, keys: ApiKeys, telemetry: Telemetry
    ) -> None:
        self._upstream, self._telemetry = upstream, telemetry
        self._limits = limits = config.limits
        self._reader = BodyReader(limits, config.http.read_timeout_seconds)
        # The worker has these limits too, but requests also wait here before they reach a worker.
        self._queue = Quota(limits.max_queue, "open requests and choices", "max_queue", keys)
        self._memory = Quota(limits.max_queue_bytes, "buffered bytes", "max_queue_bytes", keys)
        self._gateway_id = new_id()
        self._open_requests = 0
        telemetry.open_requests.set_function(lambda: self._open_requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, started = Request(scope, receive), time.monotonic()
        adapter, client = scope["api"].adapters[scope["path"]](new_id()), request.user.name
        with Allocation(self._queue, client) as queue, Allocation(self._memory, client) as memory:
            responder = Responder(request, adapter, send, memory)
            adapter.client, adapter.usage = client, lambda: responder.usage
            self._open_requests += 1
            try:
                await self._handle(request, responder, queue, memory)
            finally:
                self._open_requests -= 1
                seconds, outcome = time.monotonic() - started, responder.outcome
                self._telemetry.record_request(scope, adapter.request_id, client, outcome, seconds)

    async def _handle(
        self, request: Request, responder: "Responder", queue: Allocation, memory: Allocation
    ) -> None:
        async with anyio.create_task_group() as tasks:
            try:
                queue.take(1)
                body = await self._reader.read(request, responder.adapter, memory)
                self._record_ignored(request, responder.adapter)
                queue.take(self._extra_choices(body))
                tasks.start_soon(_cancel_on_disconnect, request.receive, tasks.cancel_scope)
                tasks.start_soon(responder.keep_alive)
                if isinstance(body, Command):
                    await responder.run_command(body)
                else:
                    await self._run(body, request, responder)
                responder.outcome = "ok"
            except StokerError as error:
                await responder.send_error(HttpError.of(error))
            except ClientDisconnect:
                pass
            tasks.cancel_scope.cancel()

    def _record_ignored(self, request: Request, adapter: Adapter) -> None:
        self._telemetry.record_ignored(request.scope["path"], adapter.client, adapter.ignored)

    def _extra_choices(self, body: StokerRequest | Command) -> int:
        """Choices past `max_n` do not count, so that the worker's 400 is not hidden by a 429."""
        choices = body.choice_count if isinstance(body, GenerationRequest) else 1
        return choices - 1 if choices <= self._limits.max_n else 0

    async def _run(self, body: StokerRequest, request: Request, responder: "Responder") -> None:
        adapter, caller = responder.adapter, request.user
        needs = _CAPABILITY_BY_REQUEST.get(type(body), "completion")
        entry = await self._upstream.find_model(body.model, needs=needs)
        adapter.model = entry.model_id
        body = await adapter.prepare(body, entry)
        info = await self._upstream.model_info(entry) if adapter.tool_images else None
        if info and "vision" not in info.capabilities:
            adapter.ignore(adapter.tool_image_path)
            leave_out_images(adapter.tool_images)
        self._record_ignored(request, adapter)
        body.model, options = entry.name_and_options
        options = with_defaults(adapter.load_options, options) if adapter.load_options else options
        make_call = partial(self._make_call, body, options, caller, adapter.journal_metadata)
        try:
            await self._upstream.run(body, partial(responder.attempt, make_call))
        finally:
            self._telemetry.record_usage(caller.name, entry.model_id, responder.usage)

    def _make_call(
        self,
        body: StokerRequest,
        options: ChatOptions | None,
        caller: Caller,
        metadata: str | None,
        connection: Connection,
    ) -> Call[Any]:
        call: Call[Any]
        if not isinstance(body, TokenCountRequest):
            body.priority = body.priority or caller.priority
        if isinstance(body, EmbeddingRequest):
            call = CompactEmbedding(connection, body, options)
        elif isinstance(body, RerankRequest):
            pairs = RerankParams(body.model, options, request=body)
            call = UnaryCall(connection, Rerank, pairs, RerankResponse)
        elif isinstance(body, TokenCountRequest):
            params = TokenizeParams(body.model, options, request=body.chat)
            call = UnaryCall[Any](connection, Tokenize, params, list)
            call.finish = lambda tokens: TokenCount(len(tokens))
        else:
            state = ClientState(options={body.model or "": options})
            gather = _GATHER_SECONDS_ALONE if self._open_requests == 1 else _GATHER_SECONDS_SHARED
            journaled: dict[str, Any] = {
                "namespace": journal_namespace(caller.name),
                "metadata": metadata,
            }
            if not body.durable:
                call = CompactGeneration(connection, body, state=state, gather_seconds=gather)
            elif body.stream:
                call = DurableCall(
                    connection, body, state=state, gather_seconds=gather, **journaled
                )
            else:
                assert isinstance(body, ChatCompletionRequest)
                chat = ChatParams(body.model, options, request=body, detach=True, **journaled)
                call = UnaryCall(connection, ChatStreamInit, chat, DurableAnswer)
        # The worker schedules each API key as a separate client.
        call.client_id = f"{self._gateway_id}/{caller.name}"
        return call


class Responder:
    """Runs one request's call, and sends the result, stream or error in its adapter's format."""

    def __init__(self, request: Request, adapter: Adapter, send: Send, memory: Allocation) -> None:
        self.adapter = adapter
        self.outcome = "hung_up"
        self._request, self._send, self._memory = request, send, memory
        self._call: Call[Any] | None = None
        self._embedded_tokens = 0
        self._command_streams = False
        self._stream_started = self._stream_ended = False
        self._silent = True

    @property
    def usage(self) -> Usage:
        call = self._call
        return (
            call.usage if isinstance(call, GenerationCall) else Usage.of(self._embedded_tokens, 0)
        )

    async def attempt(
        self, make_call: Callable[[Connection], Call[Any]], connection: Connection
    ) -> None:
        """Run the call on this connection. If an earlier attempt was cut off, resume it."""
        call = make_call(connection)
        call.uuid = self.adapter.request_id
        if self._call:
            call.resume_from(self._call)
        connection.submit(call)
        self._call = call
        try:
            if isinstance(call, GenerationCall) and call.streamed:
                return await self._send_stream(call)
            result = await call.wait_async()
            if not isinstance(result, TokenCount | DurableAnswer):
                self._embedded_tokens = result.usage.prompt_tokens
            if isinstance(result, ChatCompletion):
                self._locate_cache_miss(result.usage)
            await self._send_json(self.adapter.response(result))
        finally:
            call.cancel()

    async def run_command(self, command: Command) -> None:
        self._command_streams = command.stream
        result = await command.run()
        self._command_streams = False
        await (self._send_events(result, last=True) if command.stream else self._send_json(result))

    async def keep_alive(self) -> None:
        """Send nothing before a worker has the request, so that a refusal can set the status."""
        while True:
            await anyio.sleep(_KEEP_ALIVE_SECONDS)
            if self._stream_ended:  # Its last events are waiting for a slow reader.
                return
            call = self._call
            streaming = isinstance(call, GenerationCall) and call.streamed and call.accepted
            streaming |= self._command_streams
            if streaming and self._silent and (event := self.adapter.keep_alive()):
                await self._send_events(self._suspension_comment() + event)
            self._silent = True

    async def send_error(self, error: HttpError) -> None:
        self.outcome, scope = error.outcome, self._request.scope
        if self._stream_started or self.adapter.streams_error(error):
            return await self._send_events(self.adapter.error_event(error), last=True)
        response = scope["api"].error_response(error, self.adapter.headers)
        await response(scope, self._request.receive, self._send)

    def _locate_cache_miss(self, usage: Usage) -> None:
        """The worker names a part of the translated chat, which the caller has never seen."""
        miss, adapter = usage.extra.cache_miss, self.adapter
        if miss and (origin := adapter.origin_of(miss.param)) != miss.param:
            log.info("%s: the cache miss is at %s in the HTTP body", adapter.request_id, origin)
            miss.param = origin

    def _suspension_comment(self) -> bytes:
        """Only server-sent events have comments, in which to say why the stream waits."""
        notice = self._call and self._call.suspension_notice
        has_comments = self.adapter.stream_type == Adapter.stream_type
        return f": {notice}\n\n".encode() if notice and has_comments else b""

    async def _send_json(self, value: object) -> None:
        *blocks, last = await encode_in_blocks(value)
        self._memory.add(size := sum(map(len, blocks)) + len(last))
        await self._send_headers({"content-type": "application/json", "content-length": str(size)})
        for block in blocks:
            await self._send({"type": "http.response.body", "body": block, "more_body": True})
            await anyio.lowlevel.checkpoint()
        await self._send({"type": "http.response.body", "body": last})

    async def _send_stream(self, generation: GenerationCall) -> None:
        last = False
        while not last:
            chunks: list[Chunk] = await generation.results.aget_all()
            if usage := chunks[-1].usage:
                last = True
                self._locate_cache_miss(usage)
            await self._send_events(b"".join(map(self.adapter.events, chunks)), last=last)

    async def _send_events(self, events: bytes, *, last: bool = False) -> None:
        self._stream_ended |= last
        if events:  # An adapter may hold chunks back, as for a tool call that it sends whole.
            self._silent = False
        if not self._stream_started:
            self._stream_started = True
            await self._send_headers({"content-type": self.adapter.stream_type} | STREAM_HEADERS)
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def _send_headers(self, headers: dict[str, str]) -> None:
        raw = Headers(headers | self.adapter.headers).raw
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
