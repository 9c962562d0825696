"""The owner's requests, which reach across clients: list, cancel and evict."""

import time
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, assert_never
from weakref import WeakKeyDictionary

from anyio.abc import TaskGroup

from stoker_engine.pool.pool import ModelPool
from stoker_engine.runtime.logs import log
from stoker_engine.server.call import Call
from stoker_engine.server.catalogue import Catalogue
from stoker_engine.server.dispatch import Work
from stoker_engine.server.repeats import Exchange
from stoker_engine.server.session import Held, Session, Task
from stoker_engine.server.stream import Stream
from stoker_protocol import messages as m
from stoker_protocol.completions import Chunk
from stoker_protocol.errors import AccessDeniedError, InvalidRequestError, StreamNotFoundError
from stoker_protocol.results import OpenRequest

_REMEMBERED_CANCELS = 1024


@dataclass
class _Record:
    uuid: str
    kind: str
    received: float
    model: str | None
    tokens: int = 0

    def count(self, chunk: Chunk) -> None:
        self.tokens += sum(len(choice.tokens) for choice in chunk.choices)


class _Open(NamedTuple):
    client_key: object
    request: OpenRequest


class Oversight:
    def __init__(
        self,
        sessions: Mapping[Any, Session],
        pool: ModelPool,
        catalogue: Catalogue,
        tasks: TaskGroup,
    ) -> None:
        self._sessions, self._pool, self._catalogue, self._tasks = sessions, pool, catalogue, tasks
        self._records: WeakKeyDictionary[Stream | Task | Held, _Record] = WeakKeyDictionary()
        self._cancelled: deque[tuple[object, str]] = deque(maxlen=_REMEMBERED_CANCELS)

    def follow(self, client_key: object, call: Call, request: Work) -> None:
        """Take note of work that has just been started."""
        if (session := self._sessions.get(client_key)) is None:
            return
        record = partial(_Record, call.uuid, str(request.__struct_config__.tag), call.received)
        if session.held and (held := session.held[-1]).call is call:
            self._records[held] = record(held.model.name)
            held.on_release.append(partial(self.follow, client_key, call, request))
        elif session.tasks and (task := session.tasks[-1]).call.first is call:
            self._records[task] = record(_model_of(request))
        elif (stream := session.streams.get(call.uuid)) and not stream.ended:
            if stream in self._records:
                return
            resume = _resume_of(request)
            so_far = sum(len(choice.tokens) for choice in resume.choices) if resume else 0
            self._records[stream] = record(session.open_streams[stream].name, so_far)
            stream.observers.append(self._records[stream].count)
            # A client that was not reading has missed the ending, and takes the stream for lost.
            if resume and (client_key, call.uuid) in self._cancelled:
                stream.interrupt()

    def answer(self, call: Call, request: m.ListRequests | m.CancelRequest | m.EvictModel) -> None:
        if self._catalogue.remote:
            raise AccessDeniedError("A remote client may not see or stop other clients' work")
        match request:
            case m.ListRequests():
                requests = [each.request for each in self._open()]
                call.reply(sorted(requests, key=lambda each: -each.age_seconds))
            case m.CancelRequest(content=which):
                call.reply(self._cancel(which.request_id))
            case m.EvictModel(content=model):
                task = Task(Exchange(call, request))
                self._tasks.start_soon(task.run, partial(self._evict, model.model_id))
            case _:
                assert_never(request)

    def _open(self) -> Iterator[_Open]:
        now = time.monotonic()
        for key, session in self._sessions.items():
            client = f"{zlib.crc32(repr(key).encode()):08x}"
            work: list[Stream | Task | Held] = [*session.open_streams, *session.held]
            work += (task for task in session.tasks if not task.call.ended)
            for record in filter(None, map(self._records.get, work)):
                facts = (record.kind, record.model, now - record.received, record.tokens)
                yield _Open(key, OpenRequest(record.uuid, client, *facts))

    def _cancel(self, given: str) -> OpenRequest:
        found = [each for each in self._open() if each.request.full_id.startswith(given)]
        found = [each for each in found if each.request.id == given] or found
        if not found:
            raise StreamNotFoundError(f"No open request has the id {given}")
        if len(found) > 1:
            ids = [each.request.full_id for each in found]
            message = f"{len(ids)} open requests match {given}, such as {ids[0]} and {ids[1]}"
            raise InvalidRequestError(message, param="requestId", matches=ids)
        [(key, request)] = found
        log.info("%s: cancelled by the owner", request.id)
        self._cancelled.append((key, request.id))
        self._sessions[key].interrupt(request.id)
        return request

    async def _evict(self, name: str) -> int:
        return await self._pool.force_unload(name, self._catalogue.as_given(name).source)


def _resume_of(request: Work) -> m.Resume | None:
    if isinstance(request, m.ChatStreamInit | m.CompletionStreamInit):
        return request.content.resume
    return None


def _model_of(request: Work) -> str | None:
    match request:
        case m.ListModels() | m.CustomRequest():
            return None
        case m.Reload(content=load):
            return ", ".join(load.names)
        case m.Embed(content=given):
            return given.model_id or given.request.model
        case _:
            return request.content.model_id
