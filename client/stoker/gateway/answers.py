"""Sends one request's answer to an HTTP caller, whole or as server-sent events."""

from collections.abc import Callable
from functools import partial
from typing import Any

import anyio.lowlevel
import msgspec
from starlette.types import Receive, Scope, Send

from stoker.core.call import Call
from stoker.core.connection import Connection
from stoker.core.generation import Generation
from stoker.gateway.encoding import encode_in_blocks
from stoker.gateway.failures import Failure
from stoker.gateway.quota import Allocation
from stoker.gateway.upstream import Attempt
from stoker_protocol.completions import Chunk, Usage
from stoker_protocol.errors import StokerError

_QUIET_SECONDS = 1.0
_DONE = b"data: [DONE]\n\n"
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds tokens back.
]


class Answer:
    def __init__(
        self,
        make: Callable[[Connection], Call[Any]],
        request_id: str,
        model: str,
        memory: Allocation,
    ) -> None:
        self._memory = memory
        self._make, self._request_id, self._model = make, request_id, model
        self._call: Call[Any] | None = None
        self._embedded = 0
        self._started = False
        self._quiet = True
        self.outcome = "hung_up"

    @property
    def usage(self) -> Usage:
        call = self._call
        return call.usage if isinstance(call, Generation) else Usage.of(self._embedded, 0)

    async def send(
        self, serve: Callable[[Attempt], Any], scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Return when it has all been sent, or as soon as the caller hangs up."""

        async def await_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(await_hang_up)
            tasks.start_soon(self._keep_alive, send)
            try:
                await serve(partial(self._attempt, send))
                self.outcome = "ok"
            except StokerError as error:
                failure = Failure.of(error)
                self.outcome = failure.outcome
                if self._started:
                    await self._write(send, _event(failure.body) + _DONE, last=True)
                else:
                    await failure.response_to(self._request_id)(scope, receive, send)
            finally:
                tasks.cancel_scope.cancel()

    async def _attempt(self, send: Send, connection: Connection) -> None:
        call = self._make(connection)
        if self._call:
            call.succeed(self._call)
        connection.submit(call)
        self._call = call
        try:
            if isinstance(call, Generation) and call.streamed:
                return await self._stream(call, send)
            whole = await call.wait_async()
            whole.model, self._embedded = self._model, whole.usage.prompt_tokens
            await self._send_whole(await encode_in_blocks(whole), send)
        finally:
            call.cancel()

    async def _send_whole(self, blocks: list[bytes], send: Send) -> None:
        self._memory.add(size := sum(map(len, blocks)))
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % size),
            (b"x-request-id", self._request_id.encode()),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for block in blocks[:-1]:
            await send({"type": "http.response.body", "body": block, "more_body": True})
            await anyio.lowlevel.checkpoint()
        await send({"type": "http.response.body", "body": blocks[-1]})

    async def _stream(self, generation: Generation, send: Send) -> None:
        last = False
        while not last:
            chunks: list[Chunk] = await generation.mailbox.aget_all()
            last = chunks[-1].usage is not None
            events = b"".join(self._encode(each, generation.include_usage) for each in chunks)
            await self._write(send, events + _DONE if last else events, last=last)

    async def _keep_alive(self, send: Send) -> None:
        """Until a worker has taken the request up, the status is kept open for a refusal."""
        while True:
            await anyio.sleep(_QUIET_SECONDS)
            call = self._call
            if self._quiet and isinstance(call, Generation) and call.streamed and call.under_way:
                await self._write(send, b": working\n\n")
            self._quiet = True

    async def _write(self, send: Send, data: bytes, *, last: bool = False) -> None:
        self._quiet = False
        if not self._started:
            self._started = True
            headers = [*_EVENT_HEADERS, (b"x-request-id", self._request_id.encode())]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": not last})

    def _encode(self, chunk: Chunk, include_usage: bool) -> bytes:
        event = msgspec.structs.asdict(chunk)
        event["model"] = self._model
        event["choices"] = [*map(msgspec.structs.asdict, chunk.choices)]
        for choice in event["choices"]:
            del choice["tokens"]
        if not include_usage:
            del event["usage"]
        return _event(event)


def _event(data: dict[str, Any]) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"
