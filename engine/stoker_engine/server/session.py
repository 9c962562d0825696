"""Everything that the worker keeps for one client, for as long as its lease lasts."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import anyio

from stoker_engine.pool.entry import Wanted
from stoker_engine.server.call import Call, as_stoker_error
from stoker_engine.server.router import Peer
from stoker_engine.server.stream import Stream
from stoker_protocol.errors import AbortedError, StokerError, StreamNotFoundError
from stoker_protocol.options import CatalogueEntry, ChatOptions, LogLevel
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.recap import Recap

_REMEMBERED_MODELS = 64


@dataclass(eq=False)
class Task:
    """A request that takes time, and is no generation."""

    call: Call
    loading: set[str]
    """The models of a `reload`, which `unload` stops."""
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)

    async def run(self, work: Callable[[], Awaitable[object]]) -> None:
        try:
            with self.scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                self.call.reply(await work())
        except Exception as cause:
            self.call.fail(as_stoker_error(cause))

    def abort(self) -> None:
        self.call.fail(AbortedError("The request was interrupted"))
        self.scope.cancel()


@dataclass
class Memory:
    """What `resetChat` clears."""

    chat: list[Any] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    processors: dict[str, list[LogitProcessor]] = field(default_factory=dict)
    """The raw sequence's, by model."""


@dataclass(eq=False)
class Session:
    cache_scope: str = ""
    peer: Peer | None = None
    """The connection that it last spoke on."""
    calls: set[Call] = field(default_factory=set)
    streams: dict[str, Stream] = field(default_factory=dict)
    open_streams: dict[Stream, Wanted] = field(default_factory=dict)
    latest_stream: str = ""
    tasks: list[Task] = field(default_factory=list)
    expected: dict[str, ChatOptions] = field(default_factory=dict)
    """The options that it has reloaded each model with."""
    defaults: dict[bool, str] = field(default_factory=dict)
    """The last of those, by whether it makes embeddings."""
    memory: Memory = field(default_factory=Memory)
    recap: Recap = field(default_factory=Recap)
    engine_states: dict[str, dict[Any, Any]] = field(default_factory=dict)
    catalogue: dict[str, CatalogueEntry] = field(default_factory=dict)
    log_level: LogLevel | None = None
    silent_seconds: float = 0.0
    # One client's flood of long prompts must not take every preparation thread.
    preparing: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(2))
    embedding: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(2))

    @property
    def has_work(self) -> bool:
        """Whether it is owed anything, and is still connected to be given it."""
        owed = self.tasks or not all(each.delivered for each in self.streams.values())
        return bool(owed and self.peer and self.peer.alive)

    def refuse(self, error: StokerError) -> None:
        for call in list(self.calls):
            call.fail(error)

    def expect(self, name: str, options: ChatOptions, *, embeds: bool) -> None:
        self.expected.pop(name, None)
        self.expected[name], self.defaults[embeds] = options, name
        if len(self.expected) > _REMEMBERED_MODELS:
            del self.expected[next(iter(self.expected))]

    def reset(self, *, keep_stats: bool) -> None:
        processors = self.memory.processors
        self.memory = Memory(processors=processors)
        self.recap.reset(keep_stats=keep_stats)
        for processor in chain(*processors.values()):
            processor.reset_state()

    def stream(self, stream_id: str | None) -> Stream:
        if stream := self.streams.get(stream_id or self.latest_stream):
            return stream
        which = f"stream {stream_id}" if stream_id else "stream"
        raise StreamNotFoundError(f"This client has no {which} on this worker")

    def interrupt(self, uuid: str | None) -> None:
        for task in self.tasks:
            if uuid in (None, task.call.uuid):
                task.abort()
        for stream_id, stream in list(self.streams.items()):
            if uuid in (None, stream_id):
                stream.interrupt()

    def close_stream(self, stream_id: str) -> None:
        if stream := self.streams.pop(stream_id, None):
            stream.on_error(AbortedError("The stream was closed"))

    def drop_if_neglected(self, stream: Stream) -> None:
        """Its reader's next pull finds no stream, and so resumes it."""
        for stream_id, each in list(self.streams.items()):
            if each is stream and stream.is_neglected:
                self.close_stream(stream_id)

    def stop_loading(self, source: str | None) -> None:
        for task in self.tasks:
            if source in task.loading or (source is None and task.loading):
                task.abort()
        for stream, wanted in list(self.open_streams.items()):
            if source in (None, wanted.source) and not stream.started:
                stream.interrupt()

    def age(self, seconds: float, lease: float) -> None:
        waiting = any(call.peer.alive for call in self.calls)
        self.silent_seconds = 0.0 if waiting else self.silent_seconds + seconds
        for stream_id, stream in list(self.streams.items()):
            stream.unread_seconds += seconds
            if stream.ended and stream.unread_seconds > lease:
                del self.streams[stream_id]

    def end(self) -> None:
        for task in self.tasks:
            task.abort()
        for stream_id in list(self.streams):
            self.close_stream(stream_id)
