"""Background responses. Each is a durable answer, so the gateway keeps nothing about it.

A response and its events are derived from the journaled chunks whenever they are asked for. The
same chunks always give the same events, which is what makes `starting_after` exact.
"""

import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import NoneType
from typing import TypeVar

import anyio
import msgspec
from msgspec.json import encode

from stoker.core.call import ControlCall, new_id
from stoker.core.channels import ChannelClosedError
from stoker.core.client_state import ClientState
from stoker.core.connection import Connection
from stoker.core.durable import DurableCall, describing_body
from stoker.gateway.adapter import HttpError, journal_namespace
from stoker.gateway.responses.schema import Json
from stoker.gateway.responses.store import StoredResponse
from stoker.gateway.responses.writer import ResponseHeader, ResponseWriter, encode_events
from stoker_protocol import messages as m
from stoker_protocol.completions import ChatCompletionChunk
from stoker_protocol.errors import AnswerNotFoundError, JournalError, StokerError
from stoker_protocol.results import DurableAnswer

T = TypeVar("T")

ID_MARK = "bg"
"""Marks a background response's ids, so that only those are looked up in the worker."""
KEEP_ALIVE = b": keep-alive\n\n"

_ID = re.compile(rf"_({ID_MARK}[0-9a-f]{{24}})".encode())
_MAX_MENTIONS = 256
_WAIT_SECONDS = 1.0
_GATHER_SECONDS = 0.05


class _Metadata(msgspec.Struct):
    """What the journal keeps with the answer, so that any gateway can present and continue it."""

    header: ResponseHeader
    items: msgspec.Raw
    """The input items, after those of the responses that it continues."""
    version: int = 1


def pack_metadata(header: ResponseHeader, items: bytes) -> str:
    return encode(_Metadata(header, msgspec.Raw(items))).decode()


def is_background(response_id: str) -> bool:
    return response_id.startswith("resp_") and bool(_ID.fullmatch(response_id[4:].encode()))


def mentioned_in(data: bytes) -> set[str]:
    """Return the background responses whose own ids, or whose items' ids, a request body has."""
    found = zip(range(_MAX_MENTIONS), _ID.finditer(data), strict=False)
    return {f"resp_{each[1].decode()}" for _, each in found}


class BackgroundResponses:
    """One API key's background responses."""

    _gateway_id = new_id()

    def __init__(self, connection: Connection, owner: str) -> None:
        self._connection, self._owner = connection, owner
        self._client_id = f"{self._gateway_id}/{owner}"

    async def find(self, response_id: str) -> DurableAnswer:
        return await self._ask(m.GetAnswer, response_id, DurableAnswer)

    async def cancel(self, response_id: str) -> None:
        await self._ask(m.CancelAnswer, response_id, DurableAnswer)

    async def delete(self, response_id: str) -> None:
        await self._ask(m.DeleteAnswer, response_id, NoneType)

    async def retrieve(self, answer: DurableAnswer) -> Json:
        """As with OpenAI, a response has no output until it has ended."""
        writer = ResponseWriter(_metadata_of(answer).header)
        if answer.resumable and answer.status != "running":
            await self._continue(answer)
            answer = await self.find(answer.name)
        if answer.status in ("running", "paused"):
            return writer.response | {"status": "in_progress" if answer.chunks else "queued"}
        try:
            async for _ in self._replay(answer, writer):
                pass
        except StokerError as error:
            if error.message != answer.reason:  # The answer's own failure is part of the response.
                raise
            writer.record_failure(HttpError.of(error))
        return writer.response

    async def to_stored(self, response_id: str) -> StoredResponse | None:
        """Return a response that has finished, in the form that a later request can continue."""
        try:
            answer = await self.find(response_id)
        except AnswerNotFoundError:
            return None
        if answer.status != "completed":
            return None
        response, items = await self.retrieve(answer), bytes(_metadata_of(answer).items)
        output = [*map(encode, response["output"])]
        return StoredResponse(response_id, self._owner, b"", items, output, None)

    async def stream(self, answer: DurableAnswer, starting_after: int) -> AsyncIterator[bytes]:
        """Yield the encoded events with higher sequence numbers, and the error that ends them."""
        writer = ResponseWriter(_metadata_of(answer).header)
        try:
            async for events in self._replay(answer, writer):
                unseen = [each for each in events if each["sequence_number"] > starting_after]
                yield encode_events(unseen) if events else KEEP_ALIVE
        except StokerError as error:
            yield encode_events(writer.fail(HttpError.of(error)))

    async def _replay(
        self, answer: DurableAnswer, writer: ResponseWriter
    ) -> AsyncIterator[list[Json]]:
        """Yield all of a response's events from the first, and an empty list each silent second."""
        yield [*writer.start()]
        with self._attach(answer, 0) as call, suppress(ChannelClosedError):
            while True:
                chunks: list[ChatCompletionChunk] = []
                with anyio.move_on_after(_WAIT_SECONDS):
                    chunks = await call.results.aget_all()
                yield [event for chunk in chunks for event in writer.add_chunk(chunk)]

    async def _continue(self, answer: DurableAnswer) -> None:
        """Attaching makes the worker take over an answer that none is running."""
        with (
            self._attach(answer, answer.chunks) as call,
            anyio.move_on_after(_WAIT_SECONDS),
            suppress(StokerError, ChannelClosedError),
        ):
            await call.results.aget()

    @contextmanager
    def _attach(self, answer: DurableAnswer, after: int) -> Iterator[DurableCall]:
        call = DurableCall(
            self._connection,
            describing_body(answer.name),
            answer_id=answer.id,
            after=after,
            namespace=journal_namespace(self._owner),
            state=ClientState(),
            gather_seconds=_GATHER_SECONDS if answer.resumable else 0.0,
        )
        call.client_id = self._client_id
        self._connection.submit(call)
        try:
            yield call
        finally:
            call.cancel()

    async def _ask(self, kind: Callable[..., m.Request], response_id: str, returns: type[T]) -> T:
        params = m.AnswerParams(response_id, namespace=journal_namespace(self._owner))
        request = partial(kind, params, client_id=self._client_id)
        self._connection.submit(call := ControlCall(self._connection, request, returns))
        return await call.wait_async()


def _metadata_of(answer: DurableAnswer) -> _Metadata:
    with suppress(msgspec.DecodeError):
        if (metadata := msgspec.json.decode(answer.metadata or "", type=_Metadata)).version == 1:
            return metadata
    raise JournalError(f"{answer.name} was journaled in a form that this gateway cannot read")
