"""Everything that the worker keeps for one client, for as long as its lease lasts."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import anyio

from stoker_engine.pool.entry import ModelSpec
from stoker_engine.runtime.jobs import ThreadQuota
from stoker_engine.server.call import Call, as_stoker_error
from stoker_engine.server.repeats import Exchange, Exchanges
from stoker_engine.server.router import Peer
from stoker_engine.server.stream import Stream
from stoker_protocol.client_state import ConversationState, DefaultModel, LastAnswers, ReloadHistory
from stoker_protocol.errors import AbortedError, StokerError, StreamNotFoundError
from stoker_protocol.model_names import ModelAliases, canonical_name
from stoker_protocol.options import CatalogueEntry, ChatOptions, LogLevel
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.results import ModelInfo

_REMEMBERED_MODELS = 64
_STORE_THREADS, _HANDLER_THREADS = 8, 64


@dataclass(eq=False)
class Task:
    """A request that takes time, and is no generation."""

    call: Exchange
    loading: set[str] = field(default_factory=set)
    """The names of the models of a `reload`, which `unload` stops."""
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


@dataclass(eq=False)
class Held:
    """A request that names no model, and waits for the `reload` that was sent before it."""

    call: Call
    model: DefaultModel
    on_release: list[Callable[[], object]]


@dataclass
class Memory(ConversationState):
    """What `resetChat` replaces. A request in flight keeps the old one, and so cannot undo that."""

    processors: dict[str, list[LogitProcessor]] = field(default_factory=dict)
    """The raw sequence's, by model."""
    forwards: int = 0
    """How many `forwardTokensAndSample` requests have begun."""
    latest_forward: int = 0
    """Which of them `tokens` is from."""


@dataclass(eq=False)
class Session:
    cache_scope: str = ""
    peer: Peer | None = None
    """The connection that it last spoke on."""
    calls: set[Call] = field(default_factory=set)
    streams: dict[str, Stream] = field(default_factory=dict)
    open_streams: dict[Stream, ModelSpec] = field(default_factory=dict)
    latest_stream: str = ""
    tasks: list[Task] = field(default_factory=list)
    expected: dict[str, ChatOptions] = field(default_factory=dict)
    """The options that it has reloaded each model with."""
    model_aliases: ModelAliases = field(default_factory=ModelAliases)
    reloads: ReloadHistory = field(default_factory=ReloadHistory)
    held: list[Held] = field(default_factory=list)
    exchanges: Exchanges = field(default_factory=Exchanges)
    memory: Memory = field(default_factory=Memory)
    last_answers: LastAnswers = field(init=False)
    engine_states: dict[str, dict[Any, Any]] = field(default_factory=dict)
    catalogue: dict[str, CatalogueEntry] = field(default_factory=dict)
    log_level: LogLevel | None = None
    silent_seconds: float = 0.0
    # One client's flood of long prompts must not take every preparation thread.
    preparing: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(2))
    embedding: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(2))
    store_threads: ThreadQuota = field(default_factory=lambda: ThreadQuota(_STORE_THREADS))
    handler_threads: ThreadQuota = field(default_factory=lambda: ThreadQuota(_HANDLER_THREADS))

    def __post_init__(self) -> None:
        self.last_answers = LastAnswers(self.model_aliases)

    @property
    def has_work(self) -> bool:
        """Whether it is owed anything, and is still connected to be given it."""
        owed = self.tasks or not all(each.delivered for each in self.streams.values())
        return bool(owed and self.peer and self.peer.alive)

    def refuse(self, error: StokerError) -> None:
        for call in list(self.calls):
            call.fail(error)

    def expect(self, options: ChatOptions, info: ModelInfo) -> None:
        self.expected.pop(info.model_id, None)
        self.expected[info.model_id] = options
        self.model_aliases.learn(info.model_id, info.aliases)
        if len(self.expected) > _REMEMBERED_MODELS:
            del self.expected[oldest := next(iter(self.expected))]
            self.model_aliases.forget(oldest)

    def release(self, chosen: Callable[[Held], bool]) -> None:
        """Start these held requests, in the order that they came."""
        released = dict.fromkeys(filter(chosen, self.held))
        self.held = [each for each in self.held if each not in released]
        for action in chain.from_iterable(each.on_release for each in released):
            action()

    def reset(self, *, keep_stats: bool) -> None:
        old = self.memory
        # A step in flight still feeds its processors, so the new sequence must not share them.
        in_use = old.latest_forward < old.forwards and bool(self.open_streams or self.held)
        self.memory = Memory(processors={} if in_use else dict(old.processors))
        self.last_answers.reset(keep_stats=keep_stats)
        for processor in chain(*self.memory.processors.values()):
            processor.reset_state()

    def stream(self, stream_id: str | None) -> Stream:
        if stream := self.streams.get(stream_id or self.latest_stream):
            return stream
        which = f"stream {stream_id}" if stream_id else "stream"
        raise StreamNotFoundError(f"This client has no {which} on this worker")

    def interrupt(self, uuid: str | None) -> None:
        self.release(lambda held: uuid in (None, held.call.uuid))  # It ends as its kind does.
        for task in self.tasks:
            if uuid in (None, task.call.uuid):
                task.abort()
        for stream_id, stream in list(self.streams.items()):
            if uuid in (None, stream_id):
                stream.interrupt()

    def close_stream(self, stream_id: str) -> None:
        self.release(lambda held: held.call.uuid == stream_id)
        if stream := self.streams.pop(stream_id, None):
            stream.on_error(AbortedError("The stream was closed"))

    def drop_if_neglected(self, stream: Stream) -> None:
        """Its reader's next pull finds no stream, and so resumes it."""
        for stream_id, each in list(self.streams.items()):
            if each is stream and stream.is_neglected:
                self.close_stream(stream_id)

    def stop_loading(self, source: str | None) -> None:
        names = {source, source and canonical_name(source)}
        for task in self.tasks:
            if names & task.loading or (source is None and task.loading):
                task.abort()
        identity = source and self.model_aliases.identify(source)
        for stream, spec in list(self.open_streams.items()):
            if not stream.started and identity in (None, self.model_aliases.identify(spec.source)):
                stream.interrupt()

    def age(self, seconds: float, lease: float) -> None:
        waiting = any(call.peer.alive for call in self.calls)
        self.silent_seconds = 0.0 if waiting else self.silent_seconds + seconds
        for stream_id, stream in list(self.streams.items()):
            stream.unread_seconds += seconds
            if stream.ended and stream.unread_seconds > lease:
                del self.streams[stream_id]

    def end(self) -> None:
        self.release(lambda _: True)
        for task in self.tasks:
            task.abort()
        for stream_id in list(self.streams):
            self.close_stream(stream_id)
