"""What the worker keeps for each client, for as long as the client's lease lasts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import anyio

from stoker_engine.pool.pool import ModelPool
from stoker_engine.runtime.jobs import ThreadQuota
from stoker_engine.runtime.logs import log
from stoker_engine.scheduling.proposer import OutputHistory
from stoker_engine.server.admission import SharedLimit
from stoker_engine.server.request import PendingRequest, RequestDeduplicator
from stoker_engine.server.router import ClientKey, Peer
from stoker_engine.server.stream import ChunkBuffer, StreamBuffer
from stoker_protocol.client_state import ConversationState, LastAnswers, ReloadHistory
from stoker_protocol.errors import AbortedError, StokerError, StreamNotFoundError
from stoker_protocol.model_names import ModelAliases, canonical_name
from stoker_protocol.options import LOG_LEVELS, CatalogueEntry, ChatOptions, LogLevel
from stoker_protocol.plugins import LogitProcessor
from stoker_protocol.results import ModelInfo
from stoker_protocol.settings import WorkerSettings

if TYPE_CHECKING:
    from stoker_engine.server.context import RequestContext

_MAX_REMEMBERED_MODELS = 64


@dataclass
class WorkerConversation(ConversationState):
    """A client's conversation state, with what the worker alone needs for its raw sequence."""

    processors: dict[str, list[LogitProcessor]] = field(default_factory=dict)
    """The raw sequence's logit processors, by model."""
    forwards_begun: int = 0
    """How many `forwardTokensAndSample` requests have begun."""
    latest_forward: int = 0
    """The number of the one that `tokens` is from."""


@dataclass(eq=False)
class Session:
    """One client's open work and settings."""

    key: ClientKey = (None, "")
    cache_scope: str = ""
    """Clients share cached prefixes only if their scopes are equal."""
    model_aliases: ModelAliases = field(default_factory=ModelAliases)
    peer: Peer | None = None
    """The connection that the client last sent a message on."""
    silent_seconds: float = 0.0

    unanswered: set[PendingRequest] = field(default_factory=set)
    deduplicator: RequestDeduplicator = field(default_factory=RequestDeduplicator)
    queued: dict["RequestContext[Any]", None] = field(default_factory=dict)
    """The admitted requests whose work has not finished, oldest first."""
    streams: dict[str, ChunkBuffer] = field(default_factory=dict)
    """The generations that the client can name, by uuid. Some of them may have ended."""
    open_streams: set[StreamBuffer] = field(default_factory=set)
    """The generations that have not ended, including those that a plugin's engine started."""
    latest_stream: str = ""

    catalogue: dict[str, CatalogueEntry] = field(default_factory=dict)
    log_level: LogLevel | None = None
    reloads: ReloadHistory = field(default_factory=ReloadHistory)
    reload_options: dict[str, ChatOptions] = field(default_factory=dict)
    """The options that the client last reloaded each model with."""
    conversation: WorkerConversation = field(default_factory=WorkerConversation)
    last_answers: LastAnswers = field(init=False)
    _output_histories: WeakKeyDictionary[object, OutputHistory] = field(
        default_factory=WeakKeyDictionary
    )
    engine_states: dict[str, dict[Any, Any]] = field(default_factory=dict)

    # Each client has its own thread limits, so that its flood of requests delays no other client.
    prepare_threads: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(2))
    embed_threads: defaultdict[str, anyio.CapacityLimiter] = field(
        default_factory=lambda: defaultdict(lambda: anyio.CapacityLimiter(2))
    )
    """By priority, so that a client's query does not wait for its own indexing."""
    store_threads: ThreadQuota = field(default_factory=lambda: ThreadQuota(8))
    plugin_threads: ThreadQuota = field(default_factory=lambda: ThreadQuota(64))

    def __post_init__(self) -> None:
        self.last_answers = LastAnswers(self.model_aliases)

    @property
    def has_work(self) -> bool:
        """Whether the client is connected and still has a reply or chunks to receive."""
        pending = self.queued or not all(stream.delivered for stream in self.streams.values())
        return bool(pending and self.peer and self.peer.alive)

    def output_history(self, model: object) -> OutputHistory:
        """This client's latest answers from a loaded model. No other client's drafts use them."""
        return self._output_histories.setdefault(model, OutputHistory())

    def fail_unanswered(self, error: StokerError) -> None:
        for request in list(self.unanswered):
            request.fail(error)

    def record_reload(self, options: ChatOptions, info: ModelInfo) -> None:
        self.reload_options.pop(info.model_id, None)
        self.reload_options[info.model_id] = options
        self.model_aliases.learn(info.model_id, info.aliases)
        if len(self.reload_options) > _MAX_REMEMBERED_MODELS:
            del self.reload_options[oldest := next(iter(self.reload_options))]
            self.model_aliases.forget(oldest)

    def reset_conversation(self, *, keep_stats: bool) -> None:
        old = self.conversation
        # A forward pass in flight still feeds its processors, so the new sequence cannot have them.
        in_use = old.latest_forward < old.forwards_begun and bool(self.queued)
        self.conversation = WorkerConversation(processors={} if in_use else dict(old.processors))
        self.last_answers.reset(keep_stats=keep_stats)
        for processor in chain(*self.conversation.processors.values()):
            processor.reset_state()

    def start_deferred(self, condition: Callable[["RequestContext[Any]"], bool]) -> None:
        """Start the requests that wait for a `reload` and meet the condition, oldest first."""
        for context in list(self.queued):
            if context.deferred_start and condition(context):
                start, context.deferred_start = context.deferred_start, None
                start()

    def find_stream(self, stream_id: str | None) -> ChunkBuffer:
        """None means the client's latest stream."""
        if stream := self.streams.get(stream_id or self.latest_stream):
            return stream
        which = f"stream {stream_id}" if stream_id else "stream"
        raise StreamNotFoundError(f"This client has no {which} on this worker")

    def interrupt(self, uuid: str | None) -> None:
        """Interrupt one request or, with None, all of them."""
        # A deferred request is started first, so that it ends as any other of its kind does.
        self.start_deferred(lambda context: uuid in (None, context.request.uuid))
        for context in list(self.queued):
            if uuid in (None, context.request.uuid):
                context.interrupt()

    def close_stream(self, stream_id: str) -> None:
        self.start_deferred(lambda context: context.request.uuid == stream_id)
        if stream := self.streams.pop(stream_id, None):
            stream.on_error(AbortedError("The stream was closed"))

    def close_if_unread(self, stream: StreamBuffer) -> None:
        """Release the stream's model. The client's next pull finds no stream, and resumes it."""
        for stream_id, candidate in list(self.streams.items()):
            if candidate is stream and stream.is_unread:
                self.close_stream(stream_id)

    def stop_loading(self, source: str | None) -> None:
        """Interrupt the requests that are still loading this model or, with None, any model."""
        names = {source, source and canonical_name(source)}
        for context in list(self.queued):
            if names & context.loading or (source is None and context.loading):
                context.interrupt()
        identify = self.model_aliases.identify
        for stream in [each for each in self.open_streams if not each.started]:
            if source is None or identify(source) == identify(stream.model.source):
                stream.interrupt()

    def tick(self, seconds: float, lease_seconds: float) -> None:
        waiting = any(peer.alive for request in self.unanswered for peer in request.peers)
        self.silent_seconds = 0.0 if waiting else self.silent_seconds + seconds
        for stream_id, stream in list(self.streams.items()):
            stream.unread_seconds += seconds
            if stream.ended and stream.unread_seconds > lease_seconds:
                del self.streams[stream_id]

    def cancel_all(self) -> None:
        self.start_deferred(lambda _: True)
        for stream_id in list(self.streams):
            self.close_stream(stream_id)
        self.interrupt(None)


class SessionTable:
    """The sessions of all clients whose leases have not ended."""

    def __init__(
        self, settings: WorkerSettings, pool: ModelPool, worker_id: str, *, remote: bool
    ) -> None:
        self._settings, self._pool = settings, pool
        self._worker_id, self._remote = worker_id, remote
        self._sessions: dict[ClientKey, Session] = {}
        # One connection can carry many clients, so it is connections that share this limit.
        self._limit = SharedLimit(settings.limits, "max_clients", "clients")
        self._releases: dict[Session, Callable[[], None]] = {}

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._sessions.values()))

    def __len__(self) -> int:
        return len(self._sessions)

    def renew(self, peer: Peer, client_id: str | None) -> Session:
        """Return the sender's session with its lease renewed, creating it if there is none."""
        key = peer.client_key(client_id)
        if (session := self._sessions.get(key)) is None:
            release = self._limit.acquire(peer, 1)
            # A client's own id lasts from worker to worker. A connection's id may be reused.
            own_scope = repr(key if client_id else (self._worker_id, key))
            scope = "" if self._settings.cache.shared else own_scope
            aliases = ModelAliases(follow_paths=not self._remote)
            session = self._sessions[key] = Session(key, scope, aliases)
            self._releases[session] = release
        session.peer, session.silent_seconds = peer, 0.0
        return session

    def end(self, session: Session) -> None:
        del self._sessions[session.key]
        self._releases.pop(session)()
        session.cancel_all()
        self._pool.release_owner(session)
        if session.log_level:
            self.update_log_level()

    def tick(self, seconds: float) -> None:
        lease_seconds = self._settings.limits.lease_seconds
        for session in self:
            session.tick(seconds, lease_seconds)
            if session.silent_seconds > lease_seconds:
                log.info("A client's lease has ended")
                self.end(session)

    def update_log_level(self) -> None:
        """All clients share one log, so the most verbose level that any of them asks for wins."""
        levels = [session.log_level for session in self if session.log_level]
        configured = self._settings.log_level
        # Only a local client may silence the log, and only if the operator left the default.
        if not levels or configured != "WARN" or self._remote:
            levels.append(configured)
        log.setLevel(min(LOG_LEVELS[level] for level in levels))
